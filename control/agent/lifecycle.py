"""Where an agent is in its life, and which of its actions are failing.

Only the loop's thread changes these. Any thread may read them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto

from pyroute2 import NetlinkError

from control.agent.health.progress import Progress
from dataplane.errors import DataplaneError
from dataplane.problems import Problems

KERNEL_FAILURES = (DataplaneError, OSError, NetlinkError)
"""What work on the kernel may raise. Such work is tried again, and anything else ends the agent."""


class Phase(IntEnum):
    """How far the agent has come in taking the node over. It never goes back."""

    WAITING = auto()
    """bcc is still compiling, or a flag must first be checked against the Node."""
    OPENING = auto()
    """The agent is opening a backend, and tries again for as long as that fails."""
    ADOPTED = auto()
    """A backend is open and knows the running pods. No hook has moved, and no stale entry has been pruned."""
    ACTIVE = auto()
    """The backend has the whole desired state and has taken over. From now on, damage is repaired."""
    SERVING = auto()
    """The CNI configuration is written, so the kubelet sends new pods."""


class Freshness(IntEnum):
    """What the agent has of some kinds of object. It never goes back."""

    UNREAD = auto()
    LAST_KNOWN = auto()
    """The source is out of reach, so the objects are those that an earlier agent saved."""
    CURRENT = auto()


class Lifecycle:
    """The agent's phase, and the freshness of its objects, which arrive independently of the phase.

    `network_objects` are the Nodes, Services and EndpointSlices. `policy_objects` are all the others.
    """

    def __init__(self, *, needs_policy_objects: bool) -> None:
        self.phase = Phase.WAITING
        self.network_objects = Freshness.UNREAD
        self.policy_objects = Freshness.UNREAD if needs_policy_objects else Freshness.CURRENT
        self.has_listed_pods = False  # which also name flows, and so are read without policy too

    def enter(self, phase: Phase) -> None:
        self.phase = max(self.phase, phase)

    def note_network_objects(self, freshness: Freshness) -> None:
        self.network_objects = max(self.network_objects, freshness)

    def note_policy_objects(self, freshness: Freshness) -> None:
        self.policy_objects, self.has_listed_pods = max(self.policy_objects, freshness), True

    def can_compile_policy(self, least: Freshness) -> bool:
        """Whether the local pods are known, and the policies are at least this fresh."""
        return self.phase >= Phase.ADOPTED and self.policy_objects >= least

    @property
    def is_synced(self) -> bool:
        """Whether everything that decides a new pod's network is current."""
        return self.network_objects is Freshness.CURRENT and self.can_compile_policy(Freshness.CURRENT)


class Attempts:
    """The actions whose last attempt failed. While there is one, the agent is not ready."""

    def __init__(self, problems: Problems, progress: Progress) -> None:
        self._problems, self._progress = problems, progress
        self._failing: set[str] = set()

    @property
    def any_failing(self) -> bool:
        return bool(self._failing)

    @contextmanager
    def to(self, action: str) -> Iterator[None]:
        """Run a block, and report its failure as a problem in place of raising it."""
        try:
            yield
        except KERNEL_FAILURES as error:
            self._failing.add(action)
            self._progress.undone(action)
            self._problems.set(action, f"cannot {action}: {error}")
        else:
            self._failing.discard(action)
            self._progress.done(action)
            self._problems.clear(action)
