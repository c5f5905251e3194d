"""Keeping the tunnel, encryption and the routes to peers as they should be, under every backend."""

import errno
import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from pyroute2 import IPRoute

from dataplane.addresses import Address, Network, gateway_of
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read, sysctl
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_read import GsoLimits
from dataplane.kernel.rtnl_write import Writer
from dataplane.node.encryption.encryption import Encryption, EncryptionOptions
from dataplane.node.encryption.plan import EncryptionConfig
from dataplane.node.forwarding import LOOSE_RP_FILTER, ensure_forwarding
from dataplane.node.host_links import HostLinks
from dataplane.node.paths import (
    PeerPlan,
    ProbeConfig,
    ProbeTarget,
    Route,
    Routing,
    choose_link_mtu,
    choose_mtu,
    plan_peer,
    underlay_of,
)
from dataplane.node.tables import Neighbours, Remotes, Routes
from dataplane.node.tunnel import TunnelSpec, ensure_tunnel, remove_tunnel
from dataplane.problems import Problems
from dataplane.state import LocalNode, Peer, PeerPath, Tunnel

log = logging.getLogger(__name__)

_JUMBO_OPTION_BYTES = 8  # which BIG TCP adds to an IPv6 packet
_THIS_NODE = ""  # in place of a peer's name, as the owner of the routes for our own pod CIDRs


@dataclass(frozen=True)
class NetworkOptions:
    """The flags that say how peers are reached."""

    routing: Routing
    vxlan_port: int
    vxlan_id: int
    mtu: int | None
    encryption: EncryptionOptions


@dataclass(frozen=True)
class NodeConfig:
    """The facts about this node that decide how peers are reached.

    Pods send packets of up to `pod_mtu`, and receive up to `pod_link_mtu`.
    """

    own: Peer
    host_links: HostLinks
    tunnel: Tunnel | None
    pod_mtu: int
    pod_link_mtu: int
    encryption: EncryptionConfig | None

    def local_node(self, unmasqueraded: frozenset[Network]) -> LocalNode:
        """This node as a backend is told of it."""
        return LocalNode(
            self.own.pod_cidrs,
            self.host_links.addresses,
            self.host_links.uplinks,
            self.tunnel,
            unmasqueraded,
            self.pod_link_mtu,
            self.host_links.inbound_links,
            self.host_links.bridge_ports,
            tuple(self.host_links.on_link.items()),
            self.encryption.link if self.encryption else None,
            bool(self.encryption and self.encryption.is_required),
            self.host_links.old_pod_links,
        )


class NodeNetwork:
    """Plans the path to each peer, and writes the tunnel, routes and neighbours for it.

    Nothing is written before the first `reconcile`, which also removes what no peer accounts for.
    """

    def __init__(self, iproute: IPRoute, options: NetworkOptions, problems: Problems) -> None:
        self._iproute, self._options, self._problems = iproute, options, problems
        self.writer = Writer()
        self.routes = Routes(self.writer, problems)
        self._neighbours = Neighbours(self.writer, problems)
        self._remotes = Remotes(self.writer, problems)
        self.tables = (self._remotes, self._neighbours, self.routes)
        self.encryption = Encryption(iproute, self.writer, options.encryption, problems)
        self.peers: dict[str, Peer] = {}
        self.paths: dict[str, PeerPath] = {}
        self._changed_paths: dict[str, PeerPath | None] = {}
        self._changed_targets: dict[str, ProbeTarget | None] = {}
        self.filtered: set[Network] = set()  # pod CIDRs that are tunnelled because of what probes found
        self.unroutable: set[str] = set()
        self.node_config: NodeConfig | None = None
        self._lacks_tunnel = False

    @property
    def is_incomplete(self) -> bool:
        """Whether a write has failed, so that `reconcile` should run again."""
        return self._lacks_tunnel or self.encryption.is_incomplete or any(each.failed for each in self.tables)

    @property
    def probe_config(self) -> ProbeConfig | None:
        if (config := self.node_config) is None:
            return None
        uplinks = {*config.host_links.on_link.values()}
        if config.encryption and config.encryption.link:  # a peer may move into it before this node does
            uplinks.add(config.encryption.link.link.ifindex)
        return ProbeConfig(
            config.own.pod_cidrs, config.tunnel, self._options.vxlan_id, config.pod_mtu, frozenset(uplinks)
        )

    def read_gso_limits(self) -> GsoLimits:
        """The GSO limits for pods, which are the least of the links that their packets may leave by.

        The kernel would cut a larger packet into segments in software, which is several times slower.
        """
        if (config := self.node_config) is None:
            return GsoLimits()
        links = list(config.host_links.uplinks)
        if config.tunnel and self._remotes.claims.keys():
            links.append(config.tunnel.link)
        if config.encryption and config.encryption.link:
            links.append(config.encryption.link.link)
        found = []
        for link in links:
            with explained(f"read {link.name}", tolerate=(errno.ENODEV,)):
                own = rtnl_read.link_at(link.ifindex).gso_limits
                # A slow side link, such as a BMC's, must not slow all other traffic down.
                found.append(own if link == config.host_links.main else tuple(map(max, own, GsoLimits())))
        limits = GsoLimits(*map(min, zip(*found, strict=True)))
        if config.pod_mtu + _JUMBO_OPTION_BYTES > config.host_links.main.mtu:
            # Where the stack forwards such a packet, it counts the option into the size of each segment.
            return limits._replace(ipv6=min(limits.ipv6, GsoLimits().ipv6))
        return limits

    def needs_tunnel_entry(self, key: Address | str) -> bool:
        """Whether some peer needs this neighbour's address or this remote's MAC. Any thread may ask."""
        return bool(
            self._remotes.claims.owners(key) if isinstance(key, str) else self._neighbours.claims.owners(key)
        )

    def update_peers(self, changes: Mapping[str, Peer | None]) -> None:
        """Take in peers that came, changed or (with None) left, and write only their entries."""
        for name, peer in changes.items():
            if before := self.peers.get(name):
                self.filtered -= set(before.pod_cidrs).difference(peer.pod_cidrs if peer else ())
            if peer:
                if not before or (before.addresses, before.pod_cidrs) != (peer.addresses, peer.pod_cidrs):
                    self.encryption.check_pod_ranges(peer)
                self.peers[name] = peer
            else:
                self.peers.pop(name, None)
        if self.node_config is None:
            return
        self._stage({name: self._plan(name, self.node_config) for name in changes})
        self.encryption.flush()
        for table in self.tables:
            table.flush()

    def follow_handshakes(self) -> bool:
        """Move peers into the WireGuard link or out of it. Returns False if the node needs reconciling."""
        is_intact = self.encryption.read_handshakes()
        if is_intact and (names := self.encryption.take_changed_nodes()):
            self.update_peers({name: self.peers.get(name) for name in names})
        return is_intact

    def switch_paths(self, name: str, use_tunnel: Mapping[Network, bool]) -> list[Network]:
        """Tunnel some of a peer's pod CIDRs, or cease to. Returns those that changed."""
        peer = self.peers.get(name)
        cidrs = [cidr for cidr in use_tunnel if peer and cidr in peer.pod_cidrs]
        if switched := [cidr for cidr in cidrs if use_tunnel[cidr] != (cidr in self.filtered)]:
            self.filtered.symmetric_difference_update(switched)
            self.update_peers({name: peer})
        return switched

    def reconcile(
        self, own: Peer, host_links: HostLinks, api_addresses: Collection[Address], *, has_nat: bool
    ) -> NodeConfig:
        """Compare the kernel with what this node and all its peers need, and repair what differs.

        `has_nat` says that netfilter translates Services.
        """
        before, config = self.node_config, self._configure_node(own, host_links, api_addresses)
        self.node_config = config
        self._neighbours.ifindex = self._remotes.ifindex = config.tunnel.link.ifindex if config.tunnel else 0
        changed = self.encryption.take_changed_nodes()
        plans = {name: self._plan(name, config) for name in (self.peers if config != before else changed)}
        if before is None:
            plans |= {name: self._plan(name, config) for name in self._adopt_tunnelled(plans, config)}
        # An unreachable route keeps packets for our unassigned pod addresses off the default route.
        self.routes.claims.set(_THIS_NODE, dict.fromkeys(own.pod_cidrs, Route()))
        self._stage(plans)
        self.encryption.reconcile(host_links.uplinks, has_nat=has_nat)
        for table in self.tables:
            if (repaired := table.reconcile()) and config == before and not (changed or table.failed):
                log.warning("repaired %d %s(s)", repaired, table.noun)
        return config

    def take_changed_paths(self) -> dict[str, PeerPath | None]:
        """The peers' paths that may have changed since the last call, for the backend."""
        changed, self._changed_paths = self._changed_paths, {}
        return changed

    def take_changed_targets(self) -> dict[str, ProbeTarget | None]:
        """The peers' paths that may have changed since the last call, for the prober."""
        changed, self._changed_targets = self._changed_targets, {}
        return changed

    def ensure_sysctls(self, api_versions: Collection[int]) -> None:
        """Turn on forwarding for the IP versions of the pod CIDRs and of the API's Service.

        That Service is needed before the node has a pod CIDR, and BPF looks up no route without forwarding.
        """
        if config := self.node_config:
            versions = {*api_versions, *(cidr.version for cidr in config.own.pod_cidrs)}
            links = [link.name for link in config.local_node(frozenset()).links]
            for name in ensure_forwarding(versions, links):
                log.info("set net/%s", name)
            if config.tunnel and self._options.routing is Routing.AUTO:
                # A peer may begin to tunnel before this node does. Only known nodes can send there.
                with suppress(FileNotFoundError):
                    sysctl.ensure(f"ipv4/conf/{config.tunnel.link.name}/rp_filter", LOOSE_RP_FILTER)

    def _stage(self, plans: Mapping[str, PeerPlan]) -> None:
        for name, plan in plans.items():
            self._remotes.stage(name, plan.remotes)
            self._neighbours.stage(name, plan.neighbours)
            self.routes.stage(name, plan.routes)
            self._changed_paths[name] = plan.path

    def _adopt_tunnelled(self, plans: Mapping[str, PeerPlan], config: NodeConfig) -> set[str]:
        """Keep tunnelling where an earlier agent's routes do. Returns the peers concerned."""
        switchable = {
            path.cidr: name
            for name, plan in plans.items()
            for path in (plan.target.paths if plan.target else ())
            if path.switchable
        }
        if switchable and config.tunnel:
            tunnel = config.tunnel.link.ifindex
            found = {cidr for cidr, route in self.routes.read().items() if route.ifindex == tunnel}
            self.filtered = found.intersection(switchable)
        return {switchable[cidr] for cidr in self.filtered}

    def _plan(self, name: str, config: NodeConfig) -> PeerPlan:
        """Plan one peer, and record its path, probe target and problems. It writes nothing to the kernel."""
        peer = self.peers.get(name)
        plan = PeerPlan()
        if peer:
            plan = plan_peer(
                peer, config.own, self._options.routing, config.host_links, config.tunnel, self.filtered
            )
        plan = self.encryption.plan(name, peer, plan)
        self._changed_targets[name] = plan.target
        if any(route.via is None for route in plan.routes.values()):
            self.unroutable.add(name)
        else:
            self.unroutable.discard(name)
        self._problems.set(("peer", name), *(f"Node {name}: {problem}" for problem in plan.problems))
        if plan.path:
            self.paths[name] = plan.path
        else:
            self.paths.pop(name, None)
        return plan

    def _configure_node(
        self, own: Peer, host_links: HostLinks, api_addresses: Collection[Address]
    ) -> NodeConfig:
        """Choose the MTUs, and set the tunnel and the WireGuard link up to match."""
        routing, encrypts = self._options.routing, self.encryption.is_in_use
        mtu, problem = choose_mtu(self._options.mtu, routing, own, host_links.main, encrypts=encrypts)
        self._problems.set("MTU", *filter(None, [problem]))
        link_mtu = choose_link_mtu(self._options.mtu, mtu, host_links)
        self._problems.set("own addresses", *_address_problems(own, host_links))
        tunnels = routing is Routing.VXLAN or (routing is Routing.AUTO and own.drops_foreign_addresses)
        pod_ranges = self.encryption.find_pod_ranges(own, self.peers.values(), host_links, api_addresses)
        encryption = self.encryption.configure(own, host_links, mtu, pod_ranges, tunnels)
        return NodeConfig(own, host_links, self._reconcile_tunnel(own, mtu), mtu, link_mtu, encryption)

    def _reconcile_tunnel(self, own: Peer, mtu: int) -> Tunnel | None:
        """Create, repair or remove the tunnel. If that fails, peers on the node's links are still reached."""
        options, underlay, tunnel = self._options, underlay_of(own), None
        try:
            if underlay and options.routing.may_tunnel:
                gateways = tuple(map(gateway_of, own.pod_cidrs))
                spec = TunnelSpec(underlay, options.vxlan_port, options.vxlan_id, mtu, gateways)
                tunnel = ensure_tunnel(self._iproute, self.writer, spec)
            else:
                remove_tunnel(self._iproute)
        except DataplaneError as error:
            self._lacks_tunnel = True
            self._problems.set("tunnel", str(error))
        else:
            self._lacks_tunnel = False
            self._problems.clear("tunnel")
        return tunnel


def _address_problems(own: Peer, host_links: HostLinks) -> list[str]:
    underlay = underlay_of(own)
    if underlay is None:
        return ["this Node has no InternalIP yet, so other nodes cannot reach its pods"]
    if underlay not in host_links.addresses:
        return [f"this Node's address {underlay} is on none of its links; see the kubelet's --node-ip"]
    return []
