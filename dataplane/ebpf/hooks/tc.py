"""Programs on links' tc hooks."""

import errno
from collections.abc import Iterable
from enum import IntEnum

from pyroute2 import IPRoute

from dataplane.ebpf.load.loader import Program
from dataplane.errors import DataplaneError
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.tags import FILTER_HANDLE, FILTER_NAME_PREFIX, FILTER_PRIORITY

_CLSACT_PARENT = 0xFFFFFFF1


class TcHook(IntEnum):
    """The two hooks of the clsact qdisc, by their parent handles."""

    INGRESS = 0xFFFFFFF2
    EGRESS = 0xFFFFFFF3


def attach(iproute: IPRoute, ifindex: int, link_name: str, programs: dict[TcHook, Program]) -> list[TcHook]:
    """Swap the programs in without losing a packet. Returns the hooks that did not have them."""
    with explained(f"attach to {link_name}"):
        present = {hook: filter_name(iproute, ifindex, hook) for hook in programs}
        missing = [hook for hook, program in programs.items() if present[hook] != name_of(program)]
        _refuse_foreign_filters(present.values(), link_name)
        if None in present.values():
            _add_clsact(iproute, ifindex, link_name)
        for hook in missing:
            iproute.tc(
                *("replace-filter", "bpf", ifindex, FILTER_HANDLE),
                parent=hook.value,
                prio=FILTER_PRIORITY,
                fd=programs[hook].descriptor,
                name=name_of(programs[hook]),
                direct_action=True,
            )
    return missing


def require_room(iproute: IPRoute, ifindex: int, link_name: str) -> None:
    """Raises what `attach` would about others' filters and qdiscs, and changes nothing."""
    with explained(f"read the filters of {link_name}"):
        _refuse_foreign_filters([filter_name(iproute, ifindex, hook) for hook in TcHook], link_name)
        _refuse_ingress_qdisc(iproute, ifindex, link_name)


def is_attached(iproute: IPRoute, ifindex: int) -> bool:
    with explained(f"read the filters of link {ifindex}", tolerate=(errno.ENODEV,)):
        return any(
            (filter_name(iproute, ifindex, hook) or "").startswith(FILTER_NAME_PREFIX) for hook in TcHook
        )
    return False


def detach(iproute: IPRoute, ifindex: int) -> bool:
    """Remove our programs, and their qdisc if it then holds nothing. True if there were any."""
    with explained(f"detach from link {ifindex}", tolerate=(errno.ENODEV,)):
        ours = [
            hook
            for hook in TcHook
            if (filter_name(iproute, ifindex, hook) or "").startswith(FILTER_NAME_PREFIX)
        ]
        for hook in ours:
            iproute.tc("del-filter", "bpf", ifindex, FILTER_HANDLE, parent=hook.value, prio=FILTER_PRIORITY)
        if ours and not any(list(iproute.get_filters(ifindex, parent=hook.value)) for hook in TcHook):
            iproute.tc("del", "clsact", ifindex)
        return bool(ours)
    return False


def name_of(program: Program) -> str:
    """The name of the filter that runs this program. It has the program's id, so it differs for each load."""
    return f"{FILTER_NAME_PREFIX}{program.name}:{program.id}"


def filter_name(iproute: IPRoute, ifindex: int, hook: TcHook) -> str | None:
    """The name of the filter in our place, which may be someone else's. None if the place is empty."""
    for found in iproute.get_filters(ifindex, parent=hook.value):
        if found["info"] >> 16 != FILTER_PRIORITY:
            continue
        if found.get("kind") != "bpf":
            return ""
        if found["handle"] == FILTER_HANDLE:
            return str(found.get_nested("TCA_OPTIONS", "TCA_BPF_NAME") or "")
    return None


def _add_clsact(iproute: IPRoute, ifindex: int, link_name: str) -> None:
    with explained(f"add the clsact qdisc to {link_name}", tolerate=(errno.EEXIST,)):
        iproute.tc("add", "clsact", ifindex)
        return
    _refuse_ingress_qdisc(iproute, ifindex, link_name)


def _refuse_foreign_filters(names: Iterable[str | None], link_name: str) -> None:
    if any(name is not None and not name.startswith(FILTER_NAME_PREFIX) for name in names):
        raise DataplaneError(f"another tc filter has priority {FILTER_PRIORITY} on {link_name}")


def _refuse_ingress_qdisc(iproute: IPRoute, ifindex: int, link_name: str) -> None:
    # The older "ingress" qdisc sits in the same place, and would run both programs on arriving packets.
    if any(q["parent"] == _CLSACT_PARENT and q.get("kind") != "clsact" for q in iproute.get_qdiscs(ifindex)):
        raise DataplaneError(f"{link_name} has an ingress qdisc, where the datapath needs clsact")
