"""The veth pair and the table of the detour, by which Service traffic passes the operator's rules.

bpf/lib/detour.h describes a packet's way through it.
"""

import errno
from collections.abc import Callable, Collection, Container
from contextlib import closing
from functools import partial
from ipaddress import ip_address

from pyroute2 import IPRoute

from dataplane.addresses import SOCKET_FAMILY, Address
from dataplane.kernel import sysctl
from dataplane.kernel.links import index_of
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.conntrack import Flow
from dataplane.kernel.netfilter.removal import nftables_table
from dataplane.kernel.netfilter.rewrite import rewrite
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.kernel.netfilter.table_monitor import TableMonitor
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_read import FoundRoute, look_up_route
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import DETOUR_NAME, DETOUR_TABLE_NAME, ROUTE_PROTOCOL
from dataplane.layout import CONSTANTS
from dataplane.leftover import Leftover
from dataplane.state import FrontendKey, LocalNode, Protocol, Uplink

TABLE = f"inet {DETOUR_TABLE_NAME}"
STACK_END, DATAPATH_END = DETOUR_NAME, f"{DETOUR_NAME}-bpf"

_MAC = "0e:00:00:00:00:db"  # of both ends: without ARP, a link sends to its own
_MTU = 65535
_IFF_NOARP, _IFF_LOWER_UP = 0x80, 0x10000
_SPARE_ADDRESSES = {4: ip_address("169.254.219.219"), 6: ip_address("100::219")}


def addresses_for(node: LocalNode, versions: Container[int]) -> tuple[Address, ...]:
    """Chooses the detour's address for each IP version.

    It is the first of the pod CIDR, which no pod gets, or a spare one if a previous CNI's link may hold that.
    """
    return tuple(
        _SPARE_ADDRESSES[cidr.version]
        if any(address in cidr for address in node.addresses)
        else cidr.network_address
        for cidr in node.pod_cidrs
        if cidr.version in versions
    )


class Detour:
    """Sets up, repairs and removes the detour's link, routes and nftables table."""

    def __init__(self, iproute: IPRoute) -> None:
        self._iproute, self._watch = iproute, TableMonitor()
        self._written_for: tuple[Address, ...] = ()
        self._may_exist = True  # an earlier agent may have left it

    def watch(self, alert: Callable[[], None]) -> None:
        self._watch.alert(alert)

    def ensure(self, addresses: tuple[Address, ...], frontends: Container[FrontendKey]) -> Uplink:
        """Sets up what is missing, and returns the end that the datapath must hook.

        It is cheap if nothing is.
        """
        self._may_exist = True
        with explained(f"set up the link {STACK_END}"):
            self._ensure_link(addresses)
        if addresses != self._written_for or not self._watch.is_intact(DETOUR_TABLE_NAME):
            with self._watch.replacing(DETOUR_TABLE_NAME):
                rewrite(DETOUR_TABLE_NAME, _table(addresses))
            _end_flows_to(set(self._written_for) - set(addresses))
            self._written_for = addresses
            end_udp_flows(frontends, unless_detoured=True)
        return Uplink(DATAPATH_END, index_of(DATAPATH_END), _MAC, 0, addresses)

    def remove(self) -> None:
        if self._may_exist:
            self._watch.forget(DETOUR_TABLE_NAME)
            for leftover in leftovers(self._iproute):
                leftover.remove()
            self._written_for, self._may_exist = (), False

    def _ensure_link(self, addresses: tuple[Address, ...]) -> None:
        if not index_of(STACK_END):
            settings = {"address": _MAC, "mtu": _MTU}
            self._iproute.link(
                "add", kind="veth", ifname=STACK_END, peer={"ifname": DATAPATH_END, **settings}, **settings
            )
        index = index_of(STACK_END)
        if not self._iproute.link("get", index=index)[0]["flags"] & _IFF_LOWER_UP:
            for name in (STACK_END, DATAPATH_END):
                self._iproute.link("set", ifname=name, flags=_IFF_NOARP, mask=_IFF_NOARP)
                self._iproute.link("set", ifname=name, state="up")
        for address in addresses:
            route = look_up_route(address)
            if not (isinstance(route, FoundRoute) and route.ifindex == index):
                if address.version == 6:
                    sysctl.ensure(f"ipv6/conf/{STACK_END}/disable_ipv6", "0")
                with closing(Writer()) as writer:
                    writer.put_host_route(index, address)


def end_udp_flows(
    frontends: Container[FrontendKey], port: int | None = None, *, unless_detoured: bool = False
) -> None:
    """Deletes conntrack's UDP flows to these frontends.

    Otherwise conntrack keeps a flow on the detour, or off it, for as long as its client sends.
    """

    def is_stale(flow: Flow) -> bool:
        _, address, _, dialled = flow.original
        is_spared = unless_detoured and flow.reply.source != address
        return not is_spared and FrontendKey(ip_address(address), dialled, Protocol.UDP) in frontends

    conntrack.delete(
        filter(is_stale, (flow for version in SOCKET_FAMILY for flow in conntrack.udp_flows(version, port)))
    )


def leftovers(iproute: IPRoute) -> list[Leftover]:
    found = nftables_table(DETOUR_TABLE_NAME)
    return (
        [*found, Leftover("link", STACK_END, partial(_delete_link, iproute))]
        if index_of(STACK_END)
        else found
    )


def _delete_link(iproute: IPRoute) -> None:
    with explained(f"delete {STACK_END}", tolerate=(errno.ENODEV,)):
        routes = [route for route in iproute.route("dump", oif=index_of(STACK_END)) if route.get("dst")]
        _end_flows_to([ip_address(route.get("dst")) for route in routes if route["proto"] == ROUTE_PROTOCOL])
        iproute.link("del", ifname=STACK_END)


def _end_flows_to(addresses: Collection[Address]) -> None:
    """Deletes conntrack's flows through these detour addresses.

    The connections go on by the fast path, so a later detour would find their packets out of window.
    """
    conntrack.delete(flow for address in addresses for flow in conntrack.flows_of(address))


def _table(addresses: Collection[Address]) -> str:
    major, minor = divmod(CONSTANTS["DETOUR_PRIORITY"], 1 << 16)
    tagged = f"meta priority {major:x}:{minor:x}"
    chosen = [
        (family.ip, family.version, address)
        for family in FAMILIES
        for address in addresses
        if address.version == family.version
    ]

    def for_each(rule: str) -> str:
        return "\n".join(
            f"meta nfproto ipv{v} {rule.format(ip=ip, address=address)}" for ip, v, address in chosen
        )

    return f"""table {TABLE} {{
    chain divert {{
        type nat hook prerouting priority -110
        {for_each(tagged + " dnat {ip} to {address}")}
    }}
    # Untranslated, it would reach this node's stack, whose reset would end the connection.
    chain drop_strays {{
        type filter hook prerouting priority 300
        {tagged} ct state invalid drop
    }}
    chain guard {{
        type filter hook forward priority -10
        iifname "{DATAPATH_END}" drop comment "it is no Service's after all, and would go round again"
        ct status dnat accept
        iifname "{STACK_END}" drop
        oifname "{STACK_END}" drop
    }}
    # Ahead of others' masquerade, since the datapath must see the client.
    chain keep_source {{
        type nat hook postrouting priority -110
        {for_each(f'oifname "{STACK_END}"' + " snat {ip} to {ip} saddr")}
    }}
    chain restore_destination {{
        type filter hook postrouting priority 400
        {for_each(f'oifname "{STACK_END}"' + " {ip} daddr set ct original {ip} daddr")}
    }}
}}
"""
