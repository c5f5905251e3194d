"""The path to each other node: direct or through the tunnel, as the routing mode and the probes decide."""

import logging
from collections.abc import Mapping
from functools import partial

from control.agent.backend_choice import BackendChoice
from control.agent.lifecycle import Lifecycle, Phase
from control.agent.loop import Loop, Priority
from dataplane.addresses import Network
from dataplane.node.network import NodeNetwork
from dataplane.node.probing.prober import Prober
from dataplane.node.probing.results import PathStatus, ProbeResults
from dataplane.problems import Problems, some_nodes
from dataplane.state import Peer, PeerPath

log = logging.getLogger(__name__)

_PORT = "the tunnel's UDP port (--vxlan-port)"
_TEXTS = {
    PathStatus.UNREACHABLE: "pods on {} are unreachable: no probe is answered. Check that the node and its "
    f"agent run, and that ICMP and {_PORT} pass between nodes.",
    PathStatus.PODS_BLOCKED: "pods on {} are unreachable: the node answers, but not to pod addresses. Check "
    f"that its agent runs. A network that drops them needs --routing auto or vxlan, and {_PORT} open. "
    "Encryption needs its own port (--wireguard-port) open.",
    PathStatus.TUNNEL_BLOCKED: "pods on {} are unreachable: the node answers, but not through the tunnel. "
    f"Check that its agent runs with the same --vxlan flags, and that {_PORT} is open between nodes.",
    PathStatus.SMALL_MTU: "the path MTU to {} is too small: small packets arrive, and those of the pods' MTU "
    "do not. `dpctl doctor --peer NAME` finds the --mtu that fits.",
}


class PeerPaths:
    """Keeps the routes and the backend up to date with the peers, and reports what the probes find.

    `is_settled` turns true once a path has been chosen for each peer that was known at the start.
    """

    def __init__(
        self,
        loop: Loop,
        lifecycle: Lifecycle,
        choice: BackendChoice,
        network: NodeNetwork,
        problems: Problems,
    ) -> None:
        self._lifecycle, self._choice, self._network, self._problems = lifecycle, choice, network, problems
        self.results = ProbeResults(self._report)
        self.is_settled = False
        # A switch goes ahead of other changes, since the peer is switching too.
        post = partial(loop.post, priority=Priority.REPAIR)
        self._prober = Prober(
            self.results,
            problems,
            on_switch=lambda name, verdicts: post(partial(self._switch, name, verdicts)),
            on_settled=lambda: post(self._settle),
        )

    @property
    def paths(self) -> Mapping[str, PeerPath]:
        return self._network.paths

    def update(self, changes: Mapping[str, Peer | None]) -> None:
        """Apply changes of Nodes, by name. None removes."""
        self._network.update_peers(changes)
        self._hand_on_changed_paths()

    def follow_handshakes(self) -> bool:
        """Encrypt to the peers that have answered. Returns False if the node needs reconciling."""
        is_intact = self._network.follow_handshakes()
        self._hand_on_changed_paths()
        return is_intact

    def update_probes(self) -> None:
        """Tell the prober which paths have come, gone or changed."""
        if config := self._network.probe_config:
            self._prober.update(config, self._network.take_changed_targets())

    def faulty_peers(self) -> dict[str, int]:
        """The number of peers with each fault. Any thread may ask."""
        lasting = dict(self.results.lasting())
        small = lasting.pop(PathStatus.SMALL_MTU, set())
        unreachable = self._network.unroutable.copy().union(*lasting.values())
        return {"unreachable": len(unreachable), "small_mtu": len(small)}

    def _hand_on_changed_paths(self) -> None:
        if (backend := self._choice.backend) and (paths := self._network.take_changed_paths()):
            backend.update_peers(paths)
        if self._lifecycle.phase >= Phase.ACTIVE:
            self.update_probes()

    def _settle(self) -> None:
        self.is_settled = True

    def _switch(self, name: str, verdicts: Mapping[Network, bool]) -> None:
        switched = self._network.switch_paths(name, verdicts)
        self._hand_on_changed_paths()
        for cidr in switched:
            way = "through the tunnel: the direct way failed its probes" if verdicts[cidr] else "directly"
            log.info("now reaching %s on Node %s %s", cidr, name, way)

    def _report(self, lasting: Mapping[PathStatus, set[str]]) -> None:
        """Set one problem for each kind of fault, since one cause may cut off thousands of peers."""
        for fault, text in _TEXTS.items():
            names = lasting.get(fault, set())
            line = text.format(some_nodes(names))
            self._problems.set(fault, *([line] if names else []))
