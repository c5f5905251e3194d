"""Which program belongs on which link."""

import logging
import socket
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from pyroute2 import IPRoute

from dataplane.ebpf.hooks import tc, xdp
from dataplane.ebpf.hooks.tc import TcHook
from dataplane.ebpf.load.loader import Datapath
from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl
from dataplane.kernel.links import link_exists
from dataplane.state import LocalNode, Uplink

log = logging.getLogger(__name__)

LOOPBACK = Uplink("lo", 1, "00:00:00:00:00:00", 0, ())


class Role(Enum):
    """The programs of a kind of link."""

    POD = ((TcHook.INGRESS, "from_pod"), (TcHook.EGRESS, "to_pod"))
    UPLINK = ((TcHook.INGRESS, "from_uplink"), (TcHook.EGRESS, "to_uplink"))
    IP_UPLINK = ((TcHook.INGRESS, "from_ip_uplink"), (TcHook.EGRESS, "to_ip_uplink"))
    GRE_UPLINK = ((TcHook.INGRESS, "from_gre_uplink"), (TcHook.EGRESS, "to_ip_uplink"))
    BRIDGE = ((TcHook.INGRESS, "from_bridge"), (TcHook.EGRESS, "to_uplink"))
    BRIDGE_PORT = ((TcHook.INGRESS, "from_bridge_port"),)
    # What leaves by these is not the node's: it is of a macvlan above, say.
    INBOUND = ((TcHook.INGRESS, "from_uplink"),)
    IP_INBOUND = ((TcHook.INGRESS, "from_ip_uplink"),)
    GRE_INBOUND = ((TcHook.INGRESS, "from_gre_uplink"),)
    OLD_POD = ((TcHook.INGRESS, "from_old_pod"),)
    LOOPBACK = ((TcHook.EGRESS, "to_loopback"),)


class HookedLink(NamedTuple):
    """A link, and the programs that belong on it."""

    ifindex: int
    name: str
    role: Role


def _uplink_role(link: Uplink) -> Role:
    if link.mac:
        return Role.BRIDGE if link.is_bridge else Role.UPLINK
    return Role.GRE_UPLINK if link.is_point_to_point_gre else Role.IP_UPLINK


def _inbound_role(link: Uplink) -> Role:
    if link.mac:
        return Role.INBOUND
    return Role.GRE_INBOUND if link.is_point_to_point_gre else Role.IP_INBOUND


def required_hooks(node: LocalNode) -> list[HookedLink]:
    """The links that must be hooked. Without one of these, traffic is lost or leaves with a pod's address."""
    links = (HookedLink(link.ifindex, link.name, _uplink_role(link)) for link in node.links)
    return [*links, HookedLink(LOOPBACK.ifindex, LOOPBACK.name, Role.LOOPBACK)]


def _optional_hooks(node: LocalNode) -> list[HookedLink]:
    """The links that are hooked if possible.

    Such a link may be another program's, with a qdisc in our way. Its traffic then takes the stack.
    """
    return [
        *(HookedLink(port.ifindex, port.name, Role.BRIDGE_PORT) for port in node.bridge_ports),
        *(HookedLink(link.ifindex, link.name, Role.OLD_POD) for link in node.old_pod_links),
        *(HookedLink(link.ifindex, link.name, _inbound_role(link)) for link in node.inbound_links),
    ]


class NodeHooks:
    """Attaches and repairs the programs on all links but the pods'."""

    def __init__(self, iproute: IPRoute, datapath: Datapath) -> None:
        self._iproute, self._datapath = iproute, datapath
        self._detour: list[HookedLink] = []
        self._required: list[HookedLink] = []
        self._roles: dict[int, Role] = {}

    def is_required(self, ifindex: int) -> bool:
        return any(each.ifindex == ifindex for each in (*self._detour, *self._required))

    def attach_to_detour(self, link: Uplink | None) -> None:
        self._detour = [HookedLink(link.ifindex, link.name, Role.INBOUND)] if link else []
        attach_programs(self._iproute, self._datapath, self._detour)

    def attach(self, node: LocalNode) -> list[str]:
        """Attaches what is missing, and detaches what is unwanted.

        Returns the links that lacked something.
        """
        let_loopback_take_replies()
        self._required, optional = required_hooks(node), _optional_hooks(node)
        former, self._roles = self._roles, {each.ifindex: each.role for each in (*self._required, *optional)}
        # A link that needs fewer hooks now would keep the other.
        self._detach(
            index
            for index, role in former.items()
            if index not in self._roles or len(self._roles[index].value) < len(role.value)
        )
        attached = attach_programs(self._iproute, self._datapath, [*self._detour, *self._required])
        try:
            attach_programs(self._iproute, self._datapath, optional)
        except DataplaneError as error:
            log.debug("left a link to the stack: %s", error)
        return attached

    def detach_all_but(self, pod_links: Iterable[int]) -> None:
        """Takes our programs off every link that should have none, where an earlier agent left them."""
        hooked = {*self._roles, *pod_links, *(each.ifindex for each in self._detour)}
        self._detach({ifindex for ifindex, _ in socket.if_nameindex()} - hooked)

    def _detach(self, ifindexes: Iterable[int]) -> None:
        for ifindex in ifindexes:
            xdp.detach(self._iproute, ifindex)
            tc.detach(self._iproute, ifindex)


def attach_programs(iproute: IPRoute, datapath: Datapath, wanted: Iterable[HookedLink]) -> list[str]:
    """Attach what is missing, in order. Returns the links that lacked something; raises after trying all."""
    attached, failures = [], []
    for ifindex, name, role in wanted:
        try:
            if tc.attach(iproute, ifindex, name, {hook: datapath.programs[p] for hook, p in role.value}):
                attached.append(name)
        except DataplaneError as error:
            if link_exists(ifindex):
                failures.append(str(error))
    if failures:
        raise DataplaneError("; ".join(failures))
    return attached


def let_loopback_take_replies() -> None:
    """Sets the sysctls that let `lo` accept packets between local addresses that the stack has not routed.

    The datapath hands it such packets. Unlike on other links these settings open nothing, since no packet
    from elsewhere arrives there.
    """
    for setting in ("accept_local", "route_localnet"):
        sysctl.override(f"ipv4/conf/lo/{setting}", "1", "ebpf")
