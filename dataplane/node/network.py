"""The part of the node's network that is the same under every backend."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from pyroute2 import IPRoute

from dataplane.addresses import Network, gateway_of
from dataplane.errors import DataplaneError
from dataplane.node.forwarding import ensure_forwarding
from dataplane.node.paths import PeerPlan, Route, Routing, address_of, plan_peer
from dataplane.node.survey import Survey, take_survey
from dataplane.node.tables import Neighbours, Remotes, Routes
from dataplane.node.tunnel import OVERHEAD, TunnelSpec, ensure_tunnel, remove_tunnel
from dataplane.problems import Problems
from dataplane.state import LocalNode, Peer, PeerPath, Tunnel

log = logging.getLogger(__name__)

_THIS_NODE = ""


@dataclass(frozen=True)
class NetworkOptions:
    routing: Routing
    vxlan_port: int
    vxlan_id: int
    uplinks: tuple[str, ...]
    mtu: int | None


@dataclass(frozen=True)
class Surroundings:
    """All that decides how peers are reached."""

    own: Peer
    survey: Survey
    tunnel: Tunnel | None
    pod_mtu: int

    def local_node(self, unmasqueraded: frozenset[Network]) -> LocalNode:
        return LocalNode(
            self.own.pod_cidrs, self.survey.addresses, self.survey.uplinks, self.tunnel, unmasqueraded
        )


class NodeNetwork:
    """Nothing is written before the first `reconcile`, which also removes what no peer accounts for."""

    def __init__(self, netlink: IPRoute, options: NetworkOptions, problems: Problems) -> None:
        self._netlink, self._options, self._problems = netlink, options, problems
        self.routes = Routes(netlink, problems)
        self._neighbours = Neighbours(netlink, problems)
        self._remotes = Remotes(netlink, problems)
        self.peers: dict[str, Peer] = {}
        self.surroundings: Surroundings | None = None

    @property
    def is_incomplete(self) -> bool:
        return bool(self.routes.failed or self._neighbours.failed or self._remotes.failed)

    def update_peers(self, changes: Mapping[str, Peer | None]) -> dict[str, PeerPath | None]:
        for name, peer in changes.items():
            if peer:
                self.peers[name] = peer
            else:
                self.peers.pop(name, None)
        if self.surroundings is None:
            return {}
        plans = {name: self._plan(name, self.surroundings) for name in changes}
        for name, plan in plans.items():
            self._remotes.set(name, plan.remotes)
            self._neighbours.set(name, plan.neighbours)
            self.routes.set(name, plan.routes)
        return {name: plan.path for name, plan in plans.items()}

    def reconcile(self, own: Peer) -> tuple[Surroundings, dict[str, PeerPath | None]]:
        """Look at the node afresh and mend what differs. Returns the paths that may have changed."""
        before, now = self.surroundings, self._look_around(own)
        self.surroundings = now
        self.ensure_sysctls()
        self._neighbours.ifindex = self._remotes.ifindex = now.tunnel.link.ifindex if now.tunnel else 0
        plans = {name: self._plan(name, now) for name in self.peers} if now != before else {}
        # Else packets for an unassigned address would leave by the default route.
        self.routes.claims.set(_THIS_NODE, dict.fromkeys(own.pod_cidrs, Route()))
        for name, plan in plans.items():
            self._remotes.claims.set(name, plan.remotes)
            self._neighbours.claims.set(name, plan.neighbours)
            self.routes.claims.set(name, plan.routes)
        for table in (self._remotes, self._neighbours, self.routes):
            if (mended := table.reconcile()) and now == before and not table.failed:
                log.warning("repaired %d %s(s)", mended, table.noun)
        return now, {name: plan.path for name, plan in plans.items()}

    def ensure_sysctls(self) -> None:
        if now := self.surroundings:
            links = [link.name for link in (*now.survey.uplinks, *([now.tunnel.link] if now.tunnel else []))]
            for name in ensure_forwarding({cidr.version for cidr in now.own.pod_cidrs}, links):
                log.info("set net/%s", name)

    def _plan(self, name: str, now: Surroundings) -> PeerPlan:
        peer = self.peers.get(name)
        plan = plan_peer(peer, now.own, self._options.routing, now.survey, now.tunnel) if peer else PeerPlan()
        self._problems.set(("peer", name), *(f"Node {name}: {problem}" for problem in plan.problems))
        return plan

    def _look_around(self, own: Peer) -> Surroundings:
        options = self._options
        survey = take_survey(self._netlink, own, options.uplinks)
        underlay = address_of(own, 4) or address_of(own, 6)
        overhead = OVERHEAD[underlay.version] if underlay and options.routing.may_tunnel else 0
        mtu = options.mtu or survey.main.mtu - overhead
        tunnel, trouble = None, []
        if underlay and options.routing.may_tunnel:
            gateways = tuple(map(gateway_of, own.pod_cidrs))
            try:
                tunnel = ensure_tunnel(
                    self._netlink, TunnelSpec(underlay, options.vxlan_port, options.vxlan_id, mtu, gateways)
                )
            except DataplaneError as error:
                trouble.append(str(error))
        else:
            remove_tunnel(self._netlink)
        self._problems.set("tunnel", *trouble)
        return Surroundings(own, survey, tunnel, mtu)
