"""The values of a trace, and the words for each kind of step."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from control.trace_legs import ArrivesFrom, Leg
from dataplane.addresses import Address
from dataplane.node.encryption.sessions import PeerState
from dataplane.policy_state import Rule
from dataplane.state import Endpoint, FrontendKey, Protocol

_CANDIDATES_NAMED = 3
_FROM_ROUTES: dict[str, Any] = {"computed": False, "hook": None}  # the kernel's, on either backend

_EXPLANATIONS = {
    "no_endpoint": "the Service has no usable endpoint",
    "no_local_endpoint": "the Service's traffic policy is Local, and this node has none of its endpoints",
    "policy_denied": "policy denies it",
    "source_range": "the source is outside the Service's loadBalancerSourceRanges",
    "no_route": "the node's routes do not carry it",
    "no_source_address": "the link has no address to masquerade to",
    "spoofed_source": "that source address cannot come in by this link",
    "tunnel_stranger": "only nodes may send to the tunnel's port",
    "unencrypted": "encryption is required, and the two nodes have no working WireGuard session",
    "ttl_exceeded": "the packet goes round in circles",
}
_WAYS = {ArrivesFrom.TUNNEL: "through the tunnel", ArrivesFrom.WIREGUARD: "through WireGuard"}
_POLICY_WORDS = {"allow": "is allowed", "deny": "is denied", "audit": "would be denied"}


class Packet(NamedTuple):
    """The addresses and ports of a traced packet, at one point of its path."""

    source: Endpoint
    destination: Endpoint
    protocol: Protocol

    @property
    def frontend(self) -> FrontendKey:
        return FrontendKey(*self.destination, self.protocol)

    def entering(self, node: str, origin: ArrivesFrom, hops: int = 0) -> Leg:
        source, destination = ((str(end.address), end.port) for end in (self.source, self.destination))
        return Leg(node, origin, source, destination, self.protocol.name, hops)


class Outcome(NamedTuple):
    """How a trace ends. `reason` is a drop reason."""

    verdict: Literal["forwarded", "dropped", "rejected"]
    reason: str | None = None


class Departure(NamedTuple):
    """A packet on its way to another machine, at which it will arrive from `way`."""

    packet: Packet
    way: ArrivesFrom


@dataclass
class StepLog:
    """Collects the steps of one leg. `hook` says where the packet is now; without one, steps are computed.

    `fixed_backend` is the one that the next Service is to choose. The last three fields are what was found.
    """

    node: str
    name_of: Callable[[Address], str | None]
    is_first_leg: bool
    fixed_backend: Endpoint | None
    steps: list[dict[str, Any]] = field(default_factory=list)
    hook: str | None = None
    dialled: tuple[FrontendKey, str] | None = None
    backends: list[Endpoint] = field(default_factory=list)
    delivered_to: Endpoint | None = None

    @property
    def is_at_start(self) -> bool:
        return self.is_first_leg and not self.steps

    def service(self, key: FrontendKey, name: str | None, kind: str | None) -> None:
        self.dialled = (key, name) if name else None
        known = f"{name} ({kind})" if name else "an entry that the agent did not make"
        self._add("service", f"{key} is {known}", service=name, type=kind)

    def no_service(self, key: FrontendKey, expected: str | None = None) -> None:
        doubt = f", though {expected} should be programmed there" if expected else ""
        self._add("service", f"no Service at {key}{doubt}", service=None, type=None)

    def backend(self, chosen: Endpoint, candidates: Collection[Endpoint]) -> None:
        ordered = [chosen, *(each for each in sorted(candidates, key=_in_order) if each != chosen)]
        self.backends, self.fixed_backend = self.backends or ordered, None
        text, others = self._titled(chosen), list(map(str, ordered[1:]))
        if others:
            more = len(others) - _CANDIDATES_NAMED
            text += f"; or {', '.join(others[:_CANDIDATES_NAMED])}" + (f" + {more} more" if more > 0 else "")
        self._add("backend", text, backend=str(chosen), others=others)

    def policy(self, direction: str, rule: Rule | None, *, denies: bool, audits: bool) -> None:
        """Log a policy verdict. `rule` is None if the kernel has one that the agent does not know."""
        action = "allow" if not denies else "audit" if audits else "deny"
        source = f"{rule.policy} ({rule.name})" if rule else "a rule that the agent did not write"
        text = f"{direction} {_POLICY_WORDS[action]} by {source}"
        pattern = {"domainName": rule.domain_names[0]} if rule and rule.domain_names else {}
        text += "".join(f", for the name {each}" for each in pattern.values())
        if not any(step["text"] == text for step in self.steps):
            names = {"policy": rule and rule.policy, "rule": rule and rule.name}
            self._add("policy", text, direction=direction, action=action, **names, **pattern)

    def masquerade(self, source: Address) -> None:
        self._add("masquerade", f"the source becomes {source}", source=str(source))

    def route(self, link: str, via: Address | None) -> None:
        text = f"out of {link}" + (f" via {via}" if via else "")
        self._add("route", text, link=link, nextHop=via and str(via), **_FROM_ROUTES)

    def assumed_route(self, destination: Address, way: ArrivesFrom) -> None:
        text = f"to {destination} " + _WAYS.get(way, "by the node's routes")
        self._add("route", text, link=None, nextHop=None)

    def encryption(self, peer: str | None, state: PeerState) -> None:
        whom = f"node {peer}" if peer else "a pod of the cluster's range that no known Node has"
        self._add("encryption", f"to {whom}: {state.value}", peer=peer, state=state.value, **_FROM_ROUTES)

    def deliver(self, packet: Packet) -> Outcome:
        self.delivered_to = packet.destination
        text = f"to {self._titled(packet.destination)}, which sees {packet.source.address}"
        self._add("deliver", text, destination=str(packet.destination), source=str(packet.source.address))
        return Outcome("forwarded")

    def no_route(self, *, answered: bool) -> Outcome:
        return self.stop("no_route", answered=answered, **_FROM_ROUTES)

    def stop(self, reason: str, *, answered: bool = False, **basis: Any) -> Outcome:
        self._add("reject" if answered else "drop", _EXPLANATIONS.get(reason, reason), reason=reason, **basis)
        return Outcome("rejected" if answered else "dropped", reason)

    def _titled(self, endpoint: Endpoint) -> str:
        name = self.name_of(endpoint.address)
        return f"{endpoint} ({name})" if name else str(endpoint)

    def _add(self, step: str, text: str, **details: Any) -> None:
        basis = {"computed": self.hook is None, "hook": self.hook}
        self.steps.append({"step": step, "node": self.node, "text": text, **basis, **details})


def _in_order(endpoint: Endpoint) -> tuple[int, int]:
    return int(endpoint.address), endpoint.port
