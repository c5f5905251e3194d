"""Which program belongs on which link."""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from pyroute2 import IPRoute

from dataplane.ebpf import attach
from dataplane.ebpf.attach import Hook
from dataplane.ebpf.loader import Datapath
from dataplane.errors import DataplaneError
from dataplane.node import sysctl
from dataplane.node.netlink import link_exists
from dataplane.state import Uplink

LOOPBACK = Uplink("lo", 1, "00:00:00:00:00:00", 0, ())


class Role(Enum):
    """The programs of a kind of link."""

    POD = ((Hook.INGRESS, "from_pod"), (Hook.EGRESS, "to_pod"))
    UPLINK = ((Hook.INGRESS, "from_uplink"), (Hook.EGRESS, "to_uplink"))
    LOOPBACK = ((Hook.EGRESS, "to_loopback"),)


class Attachment(NamedTuple):
    ifindex: int
    name: str
    role: Role


def attach_programs(netlink: IPRoute, datapath: Datapath, wanted: Iterable[Attachment]) -> list[str]:
    """Attach what is missing, in order. Returns the links that lacked something; raises after trying all."""
    attached, failures = [], []
    for ifindex, name, role in wanted:
        try:
            if attach.attach(netlink, ifindex, name, {hook: datapath.programs[p] for hook, p in role.value}):
                attached.append(name)
        except DataplaneError as error:
            if link_exists(ifindex):
                failures.append(str(error))
    if failures:
        raise DataplaneError("; ".join(failures))
    return attached


def let_loopback_take_replies() -> None:
    """The datapath hands `lo` packets between local addresses that the stack has not routed itself.

    Unlike on other links these settings open nothing, since no packet from elsewhere arrives there.
    """
    for setting in ("accept_local", "route_localnet"):
        sysctl.borrow(f"ipv4/conf/lo/{setting}", "1", "ebpf")
