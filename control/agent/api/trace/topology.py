"""What the agent knows of where addresses are, and of how each node would treat a packet."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from control.agent.api.trace.computed import NextHop, NodeView
from control.agent.api.trace.steps import Outcome, Packet
from control.agent.view import AgentView
from control.model.exposure import Exposure
from control.model.policy.policies import Direction
from control.trace_legs import ArrivesFrom, Backend
from dataplane.addresses import Address, Network, encode_address, gateway_of
from dataplane.domain_names import best_pattern
from dataplane.errors import DataplaneError
from dataplane.kernel.links import link_name
from dataplane.kernel.rtnl_read import FoundRoute, NoRoute, look_up_route
from dataplane.node.encryption.sessions import PeerState
from dataplane.node.paths import address_of
from dataplane.node.veth import Netns
from dataplane.policy_state import Rule
from dataplane.state import Endpoint, FrontendKey, PodLink


class NodeTopology:
    """The nodes and pods as one trace sees them. Other nodes are assumed to have this one's flags."""

    def __init__(self, view: AgentView, dns_name: str | None = None) -> None:
        if view.local_node is None or view.network.node_config is None:
            raise DataplaneError("the agent has not set up this node yet; `dpctl status` says why")
        self._view, self._dns_name = view, dns_name
        self.name, self.local = view.options.node_name, view.local_node
        self._nodes = {self.name: view.network.node_config.own, **view.network.peers}
        self.rule_named = view.policy.rule_named
        self._main_link = view.network.node_config.host_links.main.ifindex
        ways = {ArrivesFrom.TUNNEL: self.local.tunnel, ArrivesFrom.WIREGUARD: self.local.wireguard}
        self._own_links = {way: each.link.ifindex for way, each in ways.items() if each}
        self._attachments = {a: item for item in view.attachments() for a in item.link.addresses}

    def node_of(self, address: Address) -> str | None:
        """The node that has the address, or whose pod CIDR it is in."""
        if self.is_own(self.name, address):
            return self.name
        index, packed = self._view.cluster.names.nodes, encode_address(address)
        name = index.node_at(packed) or index.node_hosting(packed)
        return name if name in self._nodes else None

    def has_node(self, name: str) -> bool:
        return name in self._nodes

    def describe(self, server: Endpoint) -> Backend:
        pod = self._view.cluster.names.pod_at(server.address)
        return Backend(
            str(server.address), server.port, str(pod) if pod else None, self.node_of(server.address)
        )

    def is_own(self, node: str, address: Address) -> bool:
        peer = self._nodes[node]
        if node == self.name and (address in self.local.addresses or address.is_loopback):
            return True
        return address in peer.addresses or address in map(gateway_of, peer.pod_cidrs)

    def name_of(self, address: Address) -> str | None:
        if (node := self.node_of(address)) and self.is_own(node, address):
            return f"node {node}"
        pod = self._view.cluster.names.pod_at(address)
        return f"pod {pod}" if pod else None

    def local_pod(self, address: Address) -> PodLink | None:
        return self._attachments[address].link if address in self._attachments else None

    def traced_pattern(self, client: Address) -> str | None:
        """The pattern under which a local pod would learn the address of the name that is traced."""
        pod = self.local_pod(client)
        return (
            best_pattern(self._view.policy.patterns_of(pod.name), self._dns_name)
            if pod and self._dns_name
            else None
        )

    def netns_of(self, address: Address) -> Netns | None:
        """The network namespace of the local pod that has this address."""
        return self._attachments[address].veth.netns if address in self._attachments else None

    def way_by(self, ifindex: int) -> ArrivesFrom:
        """Where a packet that leaves by this link arrives from, as the next node sees it."""
        return next((way for way, link in self._own_links.items() if link == ifindex), ArrivesFrom.NETWORK)

    def encryption_with(self, node: str | None) -> PeerState | None:
        """The state of this node's encryption with another, or with an address that no Node has."""
        return self._view.network.encryption.state_of(node) if node else PeerState.NO_KEY

    def must_be_encrypted(self, packet: Packet, receiver: str) -> bool:
        """Whether a packet from another node is a pod's, and its receiver refuses that in the clear."""
        key, source = self._nodes[receiver].wireguard, packet.source.address
        is_pods = self._is_pod(source) or (self._is_pod(packet.destination.address) and self.node_of(source))
        return bool(key and key.is_required and is_pods)

    def arrival_link(self, source: Address, origin: ArrivesFrom) -> int:
        """The ifindex by which a packet comes into this node, or 0 for the node's own."""
        if origin is ArrivesFrom.NODE:
            return 0
        if origin is ArrivesFrom.POD:
            if pod := self.local_pod(source):
                return pod.ifindex
            raise DataplaneError(f"no pod of this agent has the address {source}; `dpctl pods` lists them")
        if origin in self._own_links:
            return self._own_links[origin]
        back = look_up_route(source)
        uplinks = {link.ifindex for link in self.local.uplinks}
        return back.ifindex if isinstance(back, FoundRoute) and back.ifindex in uplinks else self._main_link

    def route(self, packet: Packet, arrival: int = 0) -> FoundRoute | NoRoute:
        source = packet.source.address
        # The kernel has no route for a packet that comes in from its own address, or leaves from 127.0.0.1.
        if source.is_loopback or (arrival and self.is_own(self.name, source)):
            return look_up_route(packet.destination.address)
        return look_up_route(packet.destination.address, source, arrival)

    def service_at(self, node: str, key: FrontendKey) -> tuple[str, Exposure] | None:
        cluster = self._view.cluster
        if node != self.name:
            peer = self._nodes[node]
            return cluster.exposure_on(node, peer, self._view.options.node_port_ranges(peer), key)
        if (exposure := cluster.exposures.get(key)) is None:
            return None
        owner = cluster.exposures.owners(key)[0]
        pods = (item for item in self._attachments.values() if item.link.name == owner)
        return next((f"{pod.pod_namespace}/{pod.pod_name}" for pod in pods), owner), exposure

    def view_of(self, node: str, arrival: int) -> NodeView:
        return NodeView(
            pod_cidrs=self._nodes[node].pod_cidrs,
            hairpin_sources=self._hairpin_sources(node),
            owns=partial(self.is_own, node),
            service_at=partial(self.service_at, node),
            is_cluster_ip=lambda each: self._view.cluster.is_cluster_ip(each) and not self.node_of(each),
            next_hop=partial(self._routed_hop, arrival)
            if node == self.name
            else partial(self._assumed_hop, node),
            keeps_pod_source=partial(self._keeps_pod_source, node),
            is_pod=self._is_pod,
            is_node=lambda address: any(address in peer.addresses for peer in self._nodes.values()),
            tunnel_port=self.local.tunnel.port if self.local.tunnel else None,
            deciding_rule=self._deciding_rule,
            audits=self._view.options.network_policy == "audit",
        )

    def _deciding_rule(self, direction: Direction, packet: Packet) -> Rule | None:
        ends = (packet.source.address, packet.destination.address)
        pod, peer = ends if direction == "egress" else ends[::-1]
        policy, local = self._view.policy, self.local_pod(pod)
        names = {*filter(None, [self._dns_name]), *(policy.learned_for(local.name, peer) if local else ())}
        return policy.judge(direction, pod, peer, packet.protocol, packet.destination.port, names)

    def _hairpin_sources(self, node: str) -> dict[int, Address]:
        peer = self._nodes[node]
        sources: dict[int, Address] = {cidr.version: gateway_of(cidr) for cidr in peer.pod_cidrs}
        if self._view.require_backend().hairpins_ipv6_from_node_address and (address := address_of(peer, 6)):
            sources[6] = address
        return sources

    def _is_pod(self, address: Address) -> bool:
        return self._view.cluster.names.nodes.node_hosting(encode_address(address)) is not None

    def _keeps_pod_source(self, node: str, destination: Address) -> bool:
        if other := self.node_of(destination):
            return self._is_pod(destination) or not self._tunnels(node, other, destination.version)
        return _within(destination, self.local.unmasqueraded)

    def _tunnels(self, node: str, other: str, version: int) -> bool:
        """Whether two nodes use the tunnel. Two others are assumed to if this one uses it for either."""
        cidrs = [c for name in (node, other) for c in self._nodes[name].pod_cidrs if c.version == version]
        routes = filter(None, map(self._view.network.routes.claims.get, cidrs))
        return any(self.way_by(route.ifindex) is ArrivesFrom.TUNNEL for route in routes)

    def _routed_hop(self, arrival: int, packet: Packet) -> NextHop | Outcome:
        found = self.route(packet, arrival)
        if isinstance(found, NoRoute):
            return Outcome("rejected" if found.is_answered else "dropped")
        destination = packet.destination.address
        source: Address | None = packet.source.address  # nothing is masqueraded on other links
        for link in self.local.links:
            if link.ifindex == found.ifindex and link.sources:
                usual = replace(link, route_sources=())
                source = (usual if self._is_pod(destination) else link).source_towards(destination)
        return NextHop(self.way_by(found.ifindex), source, link_name(found.ifindex), found.via)

    def _assumed_hop(self, node: str, packet: Packet) -> NextHop:
        destination, peer = packet.destination.address, self._nodes[node]
        other = self.node_of(destination) if self._is_pod(destination) else None
        if other and other != node and self._tunnels(node, other, destination.version):
            gateways = (gateway_of(cidr) for cidr in peer.pod_cidrs if cidr.version == destination.version)
            return NextHop(ArrivesFrom.TUNNEL, next(gateways, None))
        receiver = self.node_of(destination)
        encrypts = receiver and receiver != node and peer.wireguard and self._nodes[receiver].wireguard
        is_pods = self._is_pod(destination) or self._is_pod(packet.source.address)
        way = ArrivesFrom.WIREGUARD if encrypts and is_pods else ArrivesFrom.NETWORK
        return NextHop(way, address_of(peer, destination.version))


def _within(address: Address, networks: Iterable[Network]) -> bool:
    return any(address in network for network in networks)
