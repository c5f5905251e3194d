"""Defines the one form into which the policies of every API are parsed."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from control.model.policy.groups import CidrBlock, NodeGroup
from control.model.policy.selectors import PodSelection
from dataplane.policy_state import PortRange, RuleAction
from dataplane.state import Protocol

Direction = Literal["ingress", "egress"]
DIRECTIONS: tuple[Direction, ...] = ("ingress", "egress")


@dataclass(frozen=True)
class DomainNames:
    """A peer's `domainNames`, as patterns."""

    patterns: tuple[str, ...]


AddressPeer = PodSelection | NodeGroup | CidrBlock
PolicyPeer = AddressPeer | DomainNames


class TierName(Enum):
    """The tiers of rules, in the order in which they are tried."""

    SERVICES = "Services"
    ADMIN = "Admin"
    NETWORK_POLICY = "NetworkPolicy"
    BASELINE = "Baseline"


class PortName(NamedTuple):
    """A port that a rule gives by name. Without `protocol`, it matches under any protocol."""

    name: str
    protocol: Protocol | None = None


class Clause(NamedTuple):
    """A rule as written in its policy. None for `peers` or `ports` matches everything."""

    action: RuleAction
    name: str
    peers: tuple[PolicyPeer, ...] | None = None
    ports: tuple[PortRange | PortName, ...] | None = None

    @property
    def patterns(self) -> tuple[str, ...]:
        named = (peer for peer in self.peers or () if isinstance(peer, DomainNames))
        return tuple(dict.fromkeys(pattern for peer in named for pattern in peer.patterns))

    @property
    def port_names(self) -> set[PortName]:
        return {port for port in self.ports or () if isinstance(port, PortName)}


@dataclass(frozen=True, eq=False)
class Policy:
    """A parsed policy of any kind.

    `clauses` has an entry for each direction that it governs. With `networks`, it is for secondary
    interfaces. A policy that `is_doubtful` has a fault that may make it select too many pods, so it must
    allow nothing.
    """

    title: str
    tier_name: TierName
    order: tuple[int, str, str]
    subject: PodSelection
    clauses: dict[Direction, tuple[Clause, ...]]
    networks: frozenset[str] | None = None
    is_doubtful: bool = False
    faults: tuple[str, ...] = ()
    uid: str = ""
    is_audited: bool = False
