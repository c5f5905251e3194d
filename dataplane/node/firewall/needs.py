"""The packets that a node needs its firewall to pass, and the chains that are sure to drop them.

Links, routes and the tunnel are read from the kernel, so `dpctl doctor` needs no agent for this.
"""

import socket
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import ip_address
from typing import NamedTuple

from dataplane.addresses import Address, Network, gateway_of, host_network
from dataplane.kernel import rtnl_read
from dataplane.kernel.links import index_of, link_name
from dataplane.kernel.rtnl_read import MAIN_TABLE
from dataplane.kernel.tags import (
    DETOUR_NAME,
    DETOUR_TABLE_NAME,
    POD_LINK_PREFIX,
    ROUTE_PROTOCOL,
    SERVICE_TABLE_NAME,
    TUNNEL_NAME,
    WIREGUARD_NAME,
)
from dataplane.node.firewall import commands
from dataplane.node.firewall.packet import ConntrackState, PacketLink, SamplePacket
from dataplane.node.firewall.rules import BaseChain, NetfilterHook, VerdictCode
from dataplane.node.firewall.traversal import Drop, Examples, Traversal
from dataplane.node.paths import Route
from dataplane.node.tables import read_routes
from dataplane.node.tunnel import read_tunnel_link
from dataplane.problems import one_line

_POD_LINK = PacketLink(f"{POD_LINK_PREFIX}0", 2**31 - 1)
_ANY_UPLINK = PacketLink("eth0", 2**31 - 2)
# Sample public addresses, which are compared with rules and never sent to. Addresses from the ranges for
# documentation would match lists of bogons.
_PUBLIC = {4: ip_address("100.1.2.3"), 6: ip_address("2600::1")}
_NEVER_REMOTE = [*map(ip_address, ("127.0.0.1", "169.254.0.1", "::1", "fe80::1"))]
_WIDEST_POD_RANGE, _WIDEST_NODE_RANGE = {4: 8, 6: 32}, {4: 16, 6: 48}
_MOST_NAMED = 4
_FROM_PODS, _TO_PODS = "from pods", "to pods"
_START = "the firewall's chain "


class Blockage(NamedTuple):
    """Traffic that the firewall drops. `command` is a shell line that lets it pass."""

    problem: str
    command: str | None

    @property
    def line(self) -> str:
        """The problem as one log line, with the command unless the log would cut that short."""
        whole = f"{self.problem}; to accept them, run: {self.command}"
        return whole if self.command and one_line(whole) == whole else f"{self.problem}; see `dpctl doctor`"


class HealthPort(NamedTuple):
    """An address and TCP port on which load balancers check this node's health."""

    address: Address
    port: int


def is_about_the_firewall(line: str) -> bool:
    return line.startswith(_START)


def health_blockages(
    chains: list[BaseChain], ports: Collection[HealthPort], inside: Collection[Address]
) -> Iterator[Blockage]:
    """Find the chains that drop load balancers' health checks.

    Their addresses are unknown, so a port counts as open if it lets in any address that is not `inside`.
    """
    if not (chains := _others_chains(chains, NetfilterHook.INPUT)):
        return
    closed: dict[Drop, set[int]] = defaultdict(set)
    for address in sorted({each.address for each in ports}, key=str):
        links = {_link_of(address), _default_link(address.version)}
        patterns = [
            SamplePacket(NetfilterHook.INPUT, address.version, link, destination=address)
            for link in links
            if link
        ]
        traversals = {
            each: Traversal(chains, each, _external_addresses([address], inside, each.version))
            for each in patterns
        }
        for port in (each.port for each in ports if each.address == address):
            drops = [
                traversal.drops(pattern._replace(port=port)) for pattern, traversal in traversals.items()
            ]
            for drop in drops[0] if drops and all(drops) else ():
                closed[next((seen for seen in closed if seen[:2] == drop[:2]), drop)].add(port)
    for drop, numbers in closed.items():
        yield Blockage(
            f"{_describe_drop(drop)} load balancers' health checks to TCP port {_first_few(sorted(numbers))}",
            commands.opening_ports(drop, "tcp", sorted(numbers)),
        )


def tunnel_blockages(chains: list[BaseChain]) -> Iterator[Blockage]:
    """Find the chains that drop the tunnel's packets from the peers that are reached through it."""
    tunnel = read_tunnel_link() if _others_chains(chains, NetfilterHook.INPUT) else None
    if tunnel and tunnel.vxlan and tunnel.vxlan.local:
        peers = _tunnelled_peers(tunnel.ifindex)
        yield from udp_blockages(chains, "the tunnel's", tunnel.vxlan.local, tunnel.vxlan.port, peers)


def udp_blockages(
    chains: list[BaseChain], whose: str, own: Address, port: int, peers: Collection[Address]
) -> Iterator[Blockage]:
    """Find the chains that drop what `peers` send to a UDP port of this node."""
    chains = _others_chains(chains, NetfilterHook.INPUT)
    link = _link_of(own) or _ANY_UPLINK
    pattern = SamplePacket(
        NetfilterHook.INPUT, own.version, link, destination=own, protocol=socket.IPPROTO_UDP, port=port
    )
    traversal, blocked = Traversal(chains, pattern), defaultdict(list)
    for peer in sorted(peers, key=int):
        for drop in traversal.drops(pattern._replace(source=peer)):
            blocked[drop].append(peer)
    for drop, senders in blocked.items():
        # Whoever reaches the tunnel's port can send as any pod, so it is opened to the nodes alone.
        sources = _covering([*map(host_network, senders)], _WIDEST_NODE_RANGE)
        yield Blockage(
            f"{_describe_drop(drop)} {whose} packets from {_first_few(senders)} to UDP port {port}",
            commands.opening_ports(drop, "udp", [port], sources),
        )


def _tunnelled_peers(tunnel: int) -> set[Address]:
    """The peers that a route leads to through the tunnel. Others may have unused entries in it."""
    next_hops = {route.via for route in read_routes().values() if route.ifindex == tunnel}
    macs = {mac for _, hop, mac in rtnl_read.permanent_entries(tunnel.__eq__) if hop in next_hops}
    remotes = rtnl_read.permanent_entries(tunnel.__eq__, socket.AF_BRIDGE)
    return {peer for _, peer, mac in remotes if mac in macs}


def forwarding_blockages(chains: list[BaseChain], *, guess: bool = False) -> Iterator[Blockage]:
    """Find the chains that drop pods' forwarded traffic.

    With `guess`, a node that has no pod CIDR yet is taken to get one of each family.
    """
    tables = {chain.table.name for chain in chains}
    if not (chains := _others_chains(chains, NetfilterHook.FORWARD)):
        return
    routes = {cidr: route for cidr, route in read_routes().items() if cidr.num_addresses > 1}
    for version in (4, 6):
        cidrs = {cidr: route for cidr, route in routes.items() if cidr.version == version}
        if cidrs or (guess and not routes):
            detours = DETOUR_TABLE_NAME in tables and _is_detoured(version)
            yield from _forwarding_blockages(chains, version, cidrs, SERVICE_TABLE_NAME in tables, detours)


def _is_detoured(version: int) -> bool:
    routes = rtnl_read.routes(lambda _, *place: place == (MAIN_TABLE, ROUTE_PROTOCOL))
    link = index_of(DETOUR_NAME)
    return any(route.destination.version == version and link in route.links for route in routes)


def _forwarding_blockages(
    chains: list[BaseChain], version: int, cidrs: dict[Network, Route], all_in_stack: bool, detours: bool
) -> Iterator[Blockage]:
    uplink = _default_link(version) or _ANY_UPLINK
    own = [each.address for each in rtnl_read.link_addresses() if each.ifindex == uplink.ifindex]
    ordered = sorted(cidrs, key=lambda cidr: int(cidr.network_address))
    examples = _external_addresses(
        [each for each in own if not each.is_link_local], map(gateway_of, ordered[:1]), version
    )
    found: dict[BaseChain, tuple[Drop, dict[str, None]]] = {}
    for traffic, packet in _forwarded_samples(
        version, uplink, {each: cidrs[each] for each in ordered}, all_in_stack, detours
    ):
        for drop in Traversal(chains, packet, examples).drops(packet):
            found.setdefault(drop.base, (drop, {}))[1][traffic] = None
    pod_range = _covering(ordered, _WIDEST_POD_RANGE) if ordered else []
    for drop, kinds in found.values():
        yield Blockage(
            f"{_describe_drop(drop)} forwarded IPv{version} packets {' and '.join(kinds)}",
            commands.forwarding(drop, pod_range, inbound=_TO_PODS in kinds) if pod_range else None,
        )


def _forwarded_samples(
    version: int, uplink: PacketLink, cidrs: dict[Network, Route], all_in_stack: bool, detours: bool
) -> Iterator[tuple[str, SamplePacket]]:
    """Yield a sample of each kind of packet that passes the FORWARD hook, with a label.

    eBPF takes the traffic between pods past the firewall, and that of node ports unless it `detours`.
    """
    pod = next((gateway_of(cidr) + 1 for cidr, route in cidrs.items() if not route.via), None)
    leaving = SamplePacket(NetfilterHook.FORWARD, version, _POD_LINK, uplink, source=pod)
    arriving = SamplePacket(NetfilterHook.FORWARD, version, uplink, _POD_LINK, destination=pod)
    yield _FROM_PODS, leaving
    yield _TO_PODS, arriving._replace(state=ConntrackState.ESTABLISHED)
    if all_in_stack or detours:
        yield _TO_PODS, arriving._replace(is_translated=True)
    if not all_in_stack:
        return
    peers = [(cidr, route) for cidr, route in cidrs.items() if route.via]
    for cidr, route in {*peers[:1], *peers[-1:]}:
        link, remote = PacketLink(link_name(route.ifindex) or "", route.ifindex), gateway_of(cidr) + 1
        if link.name not in (TUNNEL_NAME, WIREGUARD_NAME):  # as when the API server calls a webhook
            yield _TO_PODS, arriving._replace(link_in=link, source=route.via)
        yield _FROM_PODS, leaving._replace(link_out=link, destination=remote)
        yield _TO_PODS, arriving._replace(link_in=link, source=remote)
        yield _TO_PODS, arriving._replace(link_out=link, destination=remote, is_translated=True)


def _others_chains(chains: list[BaseChain], hook: NetfilterHook) -> list[BaseChain]:
    """The chains that are not ours, or none if no chain on `hook` does anything."""
    others = [chain for chain in chains if chain.table.name.partition("_")[0] != SERVICE_TABLE_NAME]
    on_hook = (chain for chain in others if chain.hook is hook and chain.kind != "nat")
    return (
        others
        if any(each.policy is VerdictCode.DROP or each.table.rules(each.name) for each in on_hook)
        else []
    )


def _external_addresses(neighbours: Iterable[Address], inside: Iterable[Address], version: int) -> Examples:
    possible, impossible = [_PUBLIC[version], *neighbours], [*inside, *_NEVER_REMOTE]
    return Examples(*([each for each in kind if each.version == version] for kind in (possible, impossible)))


def _link_of(address: Address) -> PacketLink | None:
    return _first_link(each.ifindex for each in rtnl_read.link_addresses() if each.address == address)


def _default_link(version: int) -> PacketLink | None:
    defaults = rtnl_read.routes(lambda length, table, _: (length, table) == (0, MAIN_TABLE))
    by_metric = sorted(defaults, key=lambda route: route.metric)
    return _first_link(
        link for each in by_metric if each.destination.version == version for link in each.links
    )


def _first_link(indexes: Iterable[int]) -> PacketLink | None:
    """The first of these links that exists and is not lo, by which nothing arrives from other machines."""
    links = (PacketLink(link_name(index) or "", index) for index in indexes)
    return next((link for link in links if link.name not in ("", "lo")), None)


def _covering(networks: Sequence[Network], widest: dict[int, int]) -> Sequence[Network]:
    """One network around these sorted ones, or the first few of them if that would be too wide."""
    around = networks[0]
    while networks[-1].broadcast_address not in around:
        around = around.supernet()
    return [around] if around.prefixlen >= widest[around.version] else networks[:_MOST_NAMED]


def _describe_drop(drop: Drop) -> str:
    base, table = drop.base, drop.base.table
    place = (
        f"{table.family}tables-legacy's {table.name} table"
        if table.is_legacy
        else f"table {table.family} {table.name}"
    )
    means = (
        "its policy"
        if drop.chain is None
        else "a rule"
        if drop.chain == base.name
        else f"a rule in {drop.chain}"
    )
    return f"{_START}{base.name} of {place} drops, by {means},"


def _first_few(items: Sequence[object]) -> str:
    rest = f" and {len(items) - _MOST_NAMED} more" if len(items) > _MOST_NAMED else ""
    return ", ".join(map(str, items[:_MOST_NAMED])) + rest
