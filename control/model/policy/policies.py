"""The one form that the policies of every API are read into."""

from dataclasses import dataclass
from enum import Enum
from typing import Literal, NamedTuple

from control.model.policy.groups import CidrBlock, NodeGroup
from control.model.policy.selectors import PodSelection
from dataplane.policy_state import PortRange, RuleAction
from dataplane.state import Protocol

Direction = Literal["ingress", "egress"]
DIRECTIONS: tuple[Direction, ...] = ("ingress", "egress")

PolicyPeer = PodSelection | NodeGroup | CidrBlock


class TierName(Enum):
    """The tiers, in order."""

    SERVICES = "Services"
    ADMIN = "Admin"
    NETWORK_POLICY = "NetworkPolicy"
    BASELINE = "Baseline"


class PortName(NamedTuple):
    """Without `protocol`, under whichever the container declares."""

    name: str
    protocol: Protocol | None = None


class Clause(NamedTuple):
    """A rule as its policy has it. None matches everything."""

    action: RuleAction
    name: str
    peers: tuple[PolicyPeer, ...] | None = None
    ports: tuple[PortRange | PortName, ...] | None = None

    @property
    def port_names(self) -> set[PortName]:
        return {port for port in self.ports or () if isinstance(port, PortName)}


@dataclass(frozen=True, eq=False)
class Policy:
    """`clauses` has the directions that it governs. With `networks`, it is for secondary interfaces.

    One that `is_doubtful` may select more pods than was meant, so it must open nothing.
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
