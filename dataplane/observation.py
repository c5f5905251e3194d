"""What a backend tells of the traffic that it carries."""

import struct
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from dataplane.layout import ENUMS, TYPES
from dataplane.state import FrontendKey

# A record holds an index into each of these.
CLIENTS = ENUMS["client"]
OUTCOMES = ENUMS["outcome"]
END_REASONS = ENUMS["end_reason"]
DROP_REASONS = ENUMS["drop_reason"]


class Record(NamedTuple):
    """`struct flow_record` of bpf/lib/layout.h, which says what the fields hold."""

    started: int
    ended: int
    sent_packets: int
    sent_bytes: int
    received_packets: int
    received_bytes: int
    source: bytes
    destination: bytes
    backend: bytes
    translated_source: bytes
    source_port: int
    destination_port: int
    backend_port: int
    translated_source_port: int
    protocol: int
    client: int
    outcome: int
    end_reason: int
    drop_reason: int
    rule: int


_CODES = {1: "B", 2: "H", 4: "I", 8: "Q", 16: "16s"}

RECORD = struct.Struct(
    "=8x"  # the ring buffer's own header, so that its content is passed on as it is
    + "".join(
        _CODES[field.size] if name in Record._fields else f"{field.size}x"
        for name, field in TYPES["struct flow_record"].fields
    )
)
"""Records travel in batches of bytes, which cost nothing until somebody reads them."""


class TrafficKey(NamedTuple):
    """What traffic is summed by. `frontend` is None outside Services, and `protocol` 0 in a full table."""

    frontend: FrontendKey | None
    protocol: int
    client: str


class Traffic(NamedTuple):
    """Sums of connections, packets and bytes. The client is the one who sends."""

    flows: int
    sent_packets: int
    received_packets: int
    sent_bytes: int
    received_bytes: int


class Histogram(NamedTuple):
    """A histogram of times. `buckets[n]` counts those below 2**n microseconds, and at least half of that."""

    buckets: list[int]
    microseconds: int


class Totals(NamedTuple):
    """Counters that only grow. `drops` counts packets by reason, and `lost` counts records by cause.

    `denials` counts by a rule's id the packets that it denied, or would have. A rule that is gone may be
    left out.
    """

    drops: dict[str, int]
    lost: dict[str, int]
    durations: Histogram
    handshakes: Histogram
    denials: Mapping[int, int] = {}


class Fill(NamedTuple):
    """How full a kernel table is."""

    entries: int
    capacity: int


class Observer(Protocol):
    """A backend's source of flow records and counters. It has its own thread, and any other may call it."""

    def start(self, deliver: Callable[[bytes], None]) -> None:
        """Start giving `deliver` the records of ended and dropped connections. That must return at once."""

    def stop(self) -> None:
        """Deliver the records that are at hand, and stop."""

    def open_flows(self) -> bytes:
        """The records of connections that have not ended."""

    def take_traffic(self) -> dict[TrafficKey, Traffic]:
        """What was carried since the last call. Call it at least once a minute."""

    def totals(self) -> Totals: ...

    def fill(self) -> dict[str, Fill]:
        """The kernel tables that can run full, by name."""

    def memory(self) -> dict[str, int]:
        """The bytes of kernel memory in each BPF map."""
