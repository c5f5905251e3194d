"""The agent's side of probing: it switches paths on the loop, and words what the probes found."""

import logging
from collections.abc import Callable, Mapping
from functools import partial

from control.agent.loop import Loop, Priority
from dataplane.addresses import Network
from dataplane.node.network import NodeNetwork
from dataplane.node.probing.prober import Prober
from dataplane.node.probing.results import PathStatus, ProbeResults
from dataplane.problems import Problems, some_of

log = logging.getLogger(__name__)

_PORT = "the tunnel's UDP port (--vxlan-port)"
_TEXTS = {
    PathStatus.UNREACHABLE: "pods on {} are unreachable: no probe is answered. Check that the node and its "
    f"agent run, and that ICMP and {_PORT} pass between nodes.",
    PathStatus.PODS_BLOCKED: "pods on {} are unreachable: the node answers, but not to pod addresses. Check "
    f"that its agent runs. A network that drops them needs --routing auto or vxlan, and {_PORT} open.",
    PathStatus.TUNNEL_BLOCKED: "pods on {} are unreachable: the node answers, but not through the tunnel. "
    f"Check that its agent runs with the same --vxlan flags, and that {_PORT} is open between nodes.",
    PathStatus.SMALL_MTU: "the path MTU to {} is too small: small packets arrive, and those of the pods' MTU "
    "do not. `dpctl doctor --peer NAME` finds the --mtu that fits.",
}


class Reachability:
    """`is_settled` turns true once the peers known at the start have had their way chosen.

    `paths_changed` is called after a switch.
    """

    def __init__(
        self, loop: Loop, network: NodeNetwork, problems: Problems, paths_changed: Callable[[], None]
    ) -> None:
        self._network, self._problems, self._paths_changed = network, problems, paths_changed
        self.findings = ProbeResults(self._report)
        self.is_settled = False
        # Ahead of other changes, since the peer is switching too.
        post = partial(loop.post, priority=Priority.REPAIR)
        self._prober = Prober(
            self.findings,
            problems,
            switch=lambda name, verdicts: post(partial(self._switch, name, verdicts)),
            settled=lambda: post(self._settle),
        )

    def follow_network(self) -> None:
        if origin := self._network.probe_origin:
            self._prober.update(origin, self._network.take_changed_targets())

    def faulty_peers(self) -> dict[str, int]:
        """How many have each fault. Any thread may ask."""
        lasting = dict(self.findings.lasting())
        small = lasting.pop(PathStatus.SMALL_MTU, set())
        unreachable = self._network.unroutable.copy().union(*lasting.values())
        return {"unreachable": len(unreachable), "small_mtu": len(small)}

    def _settle(self) -> None:
        self.is_settled = True

    def _switch(self, name: str, verdicts: Mapping[Network, bool]) -> None:
        switched = self._network.switch_paths(name, verdicts)
        self._paths_changed()
        for cidr in switched:
            way = "through the tunnel: the direct way failed its probes" if verdicts[cidr] else "directly"
            log.info("now reaching %s on Node %s %s", cidr, name, way)

    def _report(self, lasting: Mapping[PathStatus, set[str]]) -> None:
        """A line for each kind of fault, since one cause may cut off thousands of peers."""
        for fault, text in _TEXTS.items():
            names = lasting.get(fault, set())
            line = text.format(f"Node{'s' * (len(names) > 1)} {some_of(names)}")
            self._problems.set(fault, *([line] if names else []))
