"""Which peer is checked next, so that the rate of probes does not grow with the cluster. No I/O."""

import math
from collections import OrderedDict
from collections.abc import Iterator

# The most checks that one queue starts at a time. Each may add an entry to the kernel's neighbour table,
# which by default holds 1,024 of the last 5 s.
_MOST_STARTS = 20


class PeerQueue:
    """A rate-limited queue of peers.

    Each waits `pause` seconds, and longer if the queue's checks have sent over `rate` packets a second.
    """

    def __init__(self, pause: float, rate: float) -> None:
        self._pause, self._rate = pause, rate
        self._due: OrderedDict[str, float] = OrderedDict()
        self._paid_until = -math.inf

    def add(self, name: str, now: float) -> None:
        self._due[name] = now + self._pause

    def discard(self, name: str) -> None:
        self._due.pop(name, None)

    def charge(self, packets: int, now: float) -> None:
        """Count sent packets against the rate. A second's worth can be saved up."""
        self._paid_until = max(self._paid_until, now - 1) + packets / self._rate

    def next_time(self) -> float:
        return max(next(iter(self._due.values())), self._paid_until) if self._due else math.inf

    def take_due(self, now: float) -> Iterator[str]:
        """Yield the peers whose turn has come. The caller charges for each before it takes the next."""
        for _ in range(_MOST_STARTS):
            if self.next_time() > now:
                return
            yield self._due.popitem(last=False)[0]


class Schedule:
    """A queue for each kind of peer, so that dead ones hold up no others."""

    def __init__(self) -> None:
        self.undecided = PeerQueue(0, 2000)  # new ones that may need the tunnel
        self.new = PeerQueue(0, 20)
        self.failing = PeerQueue(3, 20)
        self.healthy = PeerQueue(10, 10)
        self.queues = (self.undecided, self.new, self.failing, self.healthy)

    def put(self, name: str, queue: PeerQueue, now: float) -> None:
        self.discard(name)
        queue.add(name, now)

    def discard(self, name: str) -> None:
        for queue in self.queues:
            queue.discard(name)

    def next_time(self) -> float:
        return min(queue.next_time() for queue in self.queues)
