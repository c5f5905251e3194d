"""Checks that the kernel's state is the desired state."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from pyroute2 import IPRoute

from control.dpctl.doctor.context import CheckContext, connect
from control.dpctl.doctor.findings import Finding
from control.snapshot import SERVICES, Desired, Entries, as_hex, as_text, digests
from dataplane.cni.ipam import STATE_FILE
from dataplane.ebpf.hooks import tc
from dataplane.ebpf.hooks.links import Role
from dataplane.ebpf.maps import Map
from dataplane.ebpf.services import ServiceMaps
from dataplane.kernel.links import index_of
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import FILTER_NAME_PREFIX, TUNNEL_NAME
from dataplane.layout import MAPS
from dataplane.nftables import dump
from dataplane.node.encryption.routes import EncryptionRoutes
from dataplane.node.host_end import HostEnds
from dataplane.node.pod_end import PodEnd
from dataplane.node.tables import Neighbours, Remotes, Routes
from dataplane.problems import Problems, some_of

_SECOND_LOOK_SECONDS = 0.5  # longer than the agent waits before a repair
_RESTART = (
    "Restart the agent, which writes it again and loses no traffic. If it returns, find what changes it."
)
_NO_PROBLEMS = Problems(logging.getLogger(__name__))  # the tables want one, but only writing reports to it


class Difference(NamedTuple):
    """One `entry` that is not as desired. Those with the same `what` make one finding."""

    what: str
    entry: str
    remedy: str = _RESTART


def check_state(context: CheckContext) -> Iterator[Finding]:
    """Compare routes, neighbours, tc filters and Services in the kernel with what the agent wants."""
    return _confirmed(_in_tables, context)


def check_pods(context: CheckContext) -> Iterator[Finding]:
    """Check each pod's veth. This needs no agent: the state folder and the links record the pods."""
    return _confirmed(_in_pods, context)


def _confirmed(
    look: Callable[[CheckContext], Iterator[Difference]], context: CheckContext
) -> Iterator[Finding]:
    """Look twice, and report only what differs both times, since the cluster changes meanwhile."""
    found = set(look(context))
    if found and context.snapshot:
        time.sleep(_SECOND_LOOK_SECONDS)
        again = connect(context.state_dir)
        found.intersection_update(look(again) if again.snapshot else found.copy())
    for what, remedy in sorted({(each.what, each.remedy) for each in found}):
        yield Finding(f"{what}: {some_of(each.entry for each in found if each.what == what)}", remedy)


def _in_tables(context: CheckContext) -> Iterator[Difference]:
    desired = context.desired
    is_ebpf = context.agent.backend == "ebpf"
    with IPRoute() as iproute, closing(Writer()) as unused:
        neighbours, remotes = Neighbours(unused, _NO_PROBLEMS), Remotes(unused, _NO_PROBLEMS)
        neighbours.ifindex = remotes.ifindex = index_of(TUNNEL_NAME)
        for table in (
            Routes(unused, _NO_PROBLEMS),
            neighbours,
            remotes,
            EncryptionRoutes(unused, _NO_PROBLEMS),
        ):
            yield from _compare(table.noun, desired.tables[table.noun], as_text(table.read()))
        if is_ebpf:
            yield from _in_filters(iproute, context)
    if is_ebpf:
        yield from _in_maps(context.pins, desired)
        return
    yield from _compare(SERVICES, desired.tables[SERVICES], digests(dump.frontends()))
    known = dump.pod_link_names()
    for pod in context.pods:
        if pod.veth.name not in known and index_of(pod.veth.name):
            yield Difference("the nftables table lacks pods' links", str(pod))


def _in_maps(pins: Path, desired: Desired) -> Iterator[Difference]:
    with ExitStack() as stack:
        maps = {name: stack.enter_context(closing(Map(pins, name))) for name in MAPS}
        yield from _compare(
            SERVICES, desired.tables[SERVICES], digests(ServiceMaps(maps, _NO_PROBLEMS).read())
        )
        for name, wanted in desired.maps.items():
            for each in _compare(f"BPF map {name}", wanted, as_hex(maps[name].raw_items())):
                key = MAPS[name].key.decode(bytes.fromhex(each.entry))
                yield each._replace(
                    entry=str(key.get("network") or key["address"] if isinstance(key, dict) else key)
                )


def _in_filters(iproute: IPRoute, context: CheckContext) -> Iterator[Difference]:
    roles = {
        **{link: Role[role] for link, role in context.desired.attached_links.items()},
        **{pod.veth.name: Role.POD for pod in context.pods},
    }
    for link, role in roles.items():
        for hook, program in role.value if (ifindex := index_of(link)) else ():
            if not (tc.filter_name(iproute, ifindex, hook) or "").startswith(FILTER_NAME_PREFIX + program):
                yield Difference("the datapath is not attached", f"{link} {hook.name.lower()}")


def _compare(noun: str, wanted: Entries, found: Entries) -> Iterator[Difference]:
    for key in wanted.keys() | found.keys():
        if wanted.get(key) != found.get(key):
            fault = "missing" if key not in found else "wrong" if key in wanted else "left over"
            yield Difference(f"{noun} entries are {fault} in the kernel", key)


def _in_pods(context: CheckContext) -> Iterator[Difference]:
    pods, ends = context.pods, HostEnds()
    for pod in pods:
        if not context.snapshot and pod not in context.recorded:  # a running agent mends it, or says why not
            lacking = f"{context.state_dir / STATE_FILE} is missing or damaged, or lacks pods"
            yield Difference(lacking, str(pod), "Start the agent, which rebuilds it from the pods' links.")
        if not index_of(pod.veth.name):  # the pod has ended, and the agent is yet to notice
            continue
        if fault := ends.find_fault(pod.veth):
            yield Difference("pods' links are broken on the node's side", f"{pod} ({fault})")
        elif pod.veth.netns.is_reachable():
            with closing(PodEnd(pod.veth.netns)) as side:
                if fault := side.find_fault(pod.veth):
                    yield Difference(
                        "links are broken inside pods", f"{pod} ({fault})", "Recreate these pods."
                    )
