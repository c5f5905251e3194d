"""The part of the node's network that is the same under every backend."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from pyroute2 import IPRoute

from dataplane.addresses import Address, Network, gateway_of
from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl
from dataplane.kernel.rtnl_write import Writer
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

_THIS_NODE = ""
_LOOSE = "2"  # the larger of a link's rp_filter and the node's applies


@dataclass(frozen=True)
class NetworkOptions:
    routing: Routing
    vxlan_port: int
    vxlan_id: int
    mtu: int | None


@dataclass(frozen=True)
class NodeConfig:
    """All that decides how peers are reached. Pods send up to `pod_mtu`, and take up to `pod_link_mtu`."""

    own: Peer
    host_links: HostLinks
    tunnel: Tunnel | None
    pod_mtu: int
    pod_link_mtu: int

    def local_node(self, unmasqueraded: frozenset[Network]) -> LocalNode:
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
        )


class NodeNetwork:
    """Nothing is written before the first `reconcile`, which also removes what no peer accounts for."""

    def __init__(self, netlink: IPRoute, options: NetworkOptions, problems: Problems) -> None:
        self._netlink, self._options, self._problems = netlink, options, problems
        self.writer = Writer()
        self.routes = Routes(self.writer, problems)
        self._neighbours = Neighbours(self.writer, problems)
        self._remotes = Remotes(self.writer, problems)
        self.tables = (self._remotes, self._neighbours, self.routes)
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
        return self._lacks_tunnel or bool(
            self.routes.failed or self._neighbours.failed or self._remotes.failed
        )

    @property
    def probe_config(self) -> ProbeConfig | None:
        if (now := self.node_config) is None:
            return None
        uplinks = frozenset(now.host_links.on_link.values())
        return ProbeConfig(now.own.pod_cidrs, now.tunnel, self._options.vxlan_id, now.pod_mtu, uplinks)

    def needs_tunnel_entry(self, key: Address | str) -> bool:
        """A neighbour's address or a remote's MAC. Any thread may ask."""
        return bool(
            self._remotes.claims.owners(key) if isinstance(key, str) else self._neighbours.claims.owners(key)
        )

    def update_peers(self, changes: Mapping[str, Peer | None]) -> None:
        for name, peer in changes.items():
            if before := self.peers.get(name):
                self.filtered -= set(before.pod_cidrs).difference(peer.pod_cidrs if peer else ())
            if peer:
                self.peers[name] = peer
            else:
                self.peers.pop(name, None)
        if self.node_config is None:
            return
        plans = {name: self._plan(name, self.node_config) for name in changes}
        for name, plan in plans.items():
            self._remotes.set(name, plan.remotes)
            self._neighbours.set(name, plan.neighbours)
            self.routes.set(name, plan.routes)
            self._changed_paths[name] = plan.path

    def switch_paths(self, name: str, verdicts: Mapping[Network, bool]) -> list[Network]:
        """Tunnel some of a peer's pod CIDRs, or cease to. Returns those that changed."""
        peer = self.peers.get(name)
        cidrs = [cidr for cidr in verdicts if peer and cidr in peer.pod_cidrs]
        if switched := [cidr for cidr in cidrs if verdicts[cidr] != (cidr in self.filtered)]:
            self.filtered.symmetric_difference_update(switched)
            self.update_peers({name: peer})
        return switched

    def reconcile(self, own: Peer, host_links: HostLinks) -> NodeConfig:
        """Mend what differs from what `own` and the peers need."""
        before, now = self.node_config, self._adapt_to(own, host_links)
        self.node_config = now
        self._neighbours.ifindex = self._remotes.ifindex = now.tunnel.link.ifindex if now.tunnel else 0
        plans = {name: self._plan(name, now) for name in self.peers} if now != before else {}
        if before is None:
            plans |= {name: self._plan(name, now) for name in self._adopt_tunnelled(plans, now)}
        # Else packets for an unassigned address would leave by the default route.
        self.routes.claims.set(_THIS_NODE, dict.fromkeys(own.pod_cidrs, Route()))
        for name, plan in plans.items():
            self._remotes.claims.set(name, plan.remotes)
            self._neighbours.claims.set(name, plan.neighbours)
            self.routes.claims.set(name, plan.routes)
        self._changed_paths |= {name: plan.path for name, plan in plans.items()}
        for table in self.tables:
            if (mended := table.reconcile()) and now == before and not table.failed:
                log.warning("repaired %d %s(s)", mended, table.noun)
        return now

    def take_changed_paths(self) -> dict[str, PeerPath | None]:
        """Those that may have changed since the last call."""
        changed, self._changed_paths = self._changed_paths, {}
        return changed

    def take_changed_targets(self) -> dict[str, ProbeTarget | None]:
        changed, self._changed_targets = self._changed_targets, {}
        return changed

    def ensure_sysctls(self, api_versions: Collection[int]) -> None:
        """The API's Service comes before any pod CIDR, and BPF looks up no route without forwarding."""
        if now := self.node_config:
            versions = {*api_versions, *(cidr.version for cidr in now.own.pod_cidrs)}
            links = [
                link.name for link in (*now.host_links.uplinks, *([now.tunnel.link] if now.tunnel else []))
            ]
            for name in ensure_forwarding(versions, links):
                log.info("set net/%s", name)
            if now.tunnel and self._options.routing is Routing.AUTO:
                # A peer may begin to tunnel before this node does. Only known nodes can send there.
                with suppress(FileNotFoundError):
                    sysctl.ensure(f"ipv4/conf/{now.tunnel.link.name}/rp_filter", _LOOSE)

    def _adopt_tunnelled(self, plans: Mapping[str, PeerPlan], now: NodeConfig) -> set[str]:
        """The kernel's routes are the record of what an earlier agent found. Returns the peers concerned."""
        switchable = {
            path.cidr: name
            for name, plan in plans.items()
            for path in (plan.target.paths if plan.target else ())
            if path.switchable
        }
        if switchable and now.tunnel:
            tunnel = now.tunnel.link.ifindex
            found = {cidr for cidr, route in self.routes.read().items() if route.ifindex == tunnel}
            self.filtered = found.intersection(switchable)
        return {switchable[cidr] for cidr in self.filtered}

    def _plan(self, name: str, now: NodeConfig) -> PeerPlan:
        peer = self.peers.get(name)
        plan = PeerPlan()
        if peer:
            plan = plan_peer(peer, now.own, self._options.routing, now.host_links, now.tunnel, self.filtered)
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

    def _adapt_to(self, own: Peer, host_links: HostLinks) -> NodeConfig:
        mtu, problem = choose_mtu(self._options.mtu, self._options.routing, own, host_links.main)
        self._problems.set("MTU", *filter(None, [problem]))
        link_mtu = choose_link_mtu(self._options.mtu, mtu, host_links)
        self._problems.set("own addresses", *_address_faults(own, host_links))
        return NodeConfig(own, host_links, self._settle_tunnel(own, mtu), mtu, link_mtu)

    def _settle_tunnel(self, own: Peer, mtu: int) -> Tunnel | None:
        """Without the tunnel, peers on the node's own links are still reached."""
        options, underlay, tunnel = self._options, underlay_of(own), None
        try:
            if underlay and options.routing.may_tunnel:
                gateways = tuple(map(gateway_of, own.pod_cidrs))
                spec = TunnelSpec(underlay, options.vxlan_port, options.vxlan_id, mtu, gateways)
                tunnel = ensure_tunnel(self._netlink, self.writer, spec)
            else:
                remove_tunnel(self._netlink)
        except DataplaneError as error:
            self._lacks_tunnel = True
            self._problems.set("tunnel", str(error))
        else:
            self._lacks_tunnel = False
            self._problems.clear("tunnel")
        return tunnel


def _address_faults(own: Peer, host_links: HostLinks) -> list[str]:
    underlay = underlay_of(own)
    if underlay is None:
        return ["this Node has no InternalIP yet, so other nodes cannot reach its pods"]
    if underlay not in host_links.addresses:
        return [f"this Node's address {underlay} is on none of its links; see the kubelet's --node-ip"]
    return []


_Setting = tuple[Callable[[str, str], bool], str, str]


def ensure_forwarding(versions: Collection[int], links: Collection[str]) -> list[str]:
    """Returns the sysctls that had to change."""
    changed = []
    try:
        for write, name, value in _settings(versions, links):
            with suppress(FileNotFoundError):  # a link may have gone, or have no IPv6
                if write(name, value):
                    changed.append(name)
    except OSError as error:
        raise DataplaneError(f"cannot turn on IP forwarding: {error.filename}: {error.strerror}") from None
    return changed


def _settings(versions: Collection[int], links: Collection[str]) -> Iterator[_Setting]:
    if 4 in versions:
        yield sysctl.ensure, "ipv4/ip_forward", "1"
        yield from ((sysctl.ensure, f"ipv4/conf/{link}/forwarding", "1") for link in links)
    if 6 in versions:
        # A router ignores advertisements unless told otherwise, and would lose its default route.
        # A link's own `forwarding` only says that it acts as one, so that is given back too.
        listening = [link for link in links if _listens_to_routers(link)]
        yield from ((sysctl.override, f"ipv6/conf/{link}/accept_ra", "2") for link in listening)
        yield from ((sysctl.override, f"ipv6/conf/{link}/forwarding", "1") for link in listening)
        yield from ((sysctl.ensure, f"ipv6/conf/{link}/forwarding", "1") for link in ("all", *links))


def _listens_to_routers(link: str) -> bool:
    """Whether it does as a host, now or before the agent came."""
    accept_ra = f"ipv6/conf/{link}/accept_ra"
    with suppress(FileNotFoundError):
        is_host = sysctl.read(f"ipv6/conf/{link}/forwarding") == "0"
        return sysctl.read(accept_ra) == "1" and (is_host or sysctl.is_overridden(accept_ra))
    return False
