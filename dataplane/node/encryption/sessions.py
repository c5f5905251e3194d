"""Telling from a peer's counters whether WireGuard works with it. No I/O."""

from dataclasses import dataclass
from enum import Enum

from dataplane.node.encryption.wireguard import Counters

FIRST_HANDSHAKE_SECONDS = 45.0  # a Node's key is known some time before its agent knows ours
# WireGuard gives a session up after 180 s, and an idle peer's next keepalive starts another.
HANDSHAKE_SECONDS = 240.0
# A peer acknowledges data within 10 s. Keepalives get no answer, and stay below these bytes.
UNANSWERED_SECONDS, UNANSWERED_BYTES = 30.0, 512

PEER_FAULT_START = "encryption with "  # how the problem about a peer's state begins


class PeerState(Enum):
    """How encryption fares with one peer. Users' scripts rely on the values."""

    ENCRYPTED = "encrypted"
    CONNECTING = "connecting"
    NO_KEY = "no-key"
    NO_HANDSHAKE = "no-handshake"
    STALE = "stale"


@dataclass(slots=True)
class Session:
    """The history of one public key. Times are of the monotonic clock, which no step of the date moves."""

    known_since: float
    state: PeerState = PeerState.CONNECTING
    first_handshake: float | None = None
    last_handshake: float | None = None
    _counters: Counters = Counters(0, 0, 0)  # noqa: RUF009 (immutable)
    _sent_when_answered: int = 0
    _unanswered_since: float | None = None

    def update(self, counters: Counters, now: float, unix_time: float) -> None:
        before, self._counters = self._counters, counters
        if not counters.handshake:
            self.last_handshake = None
        elif counters.handshake != before.handshake:
            # Only at first sight may it be old. Later, the date may have been set meanwhile.
            age = 0.0 if before.handshake else max(unix_time - counters.handshake, 0.0)
            self.last_handshake = now - age
            self.first_handshake = self.first_handshake or self.last_handshake
        if counters.received != before.received or counters.sent < before.sent:
            self._sent_when_answered, self._unanswered_since = counters.sent, None
        elif self._unanswered_since is None and counters.sent - self._sent_when_answered > UNANSWERED_BYTES:
            self._unanswered_since = now
        self.state = self._state_at(now)

    def _state_at(self, now: float) -> PeerState:
        if self.last_handshake is None:
            is_new = now - self.known_since < FIRST_HANDSHAKE_SECONDS
            return PeerState.CONNECTING if is_new else PeerState.NO_HANDSHAKE
        is_silent = self._unanswered_since is not None and now - self._unanswered_since >= UNANSWERED_SECONDS
        is_old = now - self.last_handshake >= HANDSHAKE_SECONDS
        return PeerState.STALE if is_silent or is_old else PeerState.ENCRYPTED
