"""What a backend tells of the traffic that it carries."""

import socket
from collections.abc import Callable, Mapping
from functools import lru_cache
from ipaddress import IPv6Address
from typing import NamedTuple, Protocol

from dataplane import state
from dataplane.addresses import decode_address
from dataplane.layout import CONSTANTS, ENUMS, packer
from dataplane.state import FrontendKey

# A record holds an index into each of these.
CLIENTS = ENUMS["client"]
OUTCOMES = ENUMS["outcome"]
END_REASONS = ENUMS["end_reason"]
DROP_REASONS = ENUMS["drop_reason"]
# The bits of a record's flags.
REFUSED, COUNTS_RETRANSMITS = CONSTANTS["RECORD_REFUSED"], CONSTANTS["RECORD_COUNTS_RETRANSMITS"]

PROTOCOLS_WITH_PORTS = frozenset(protocol.value for protocol in state.Protocol)
_PROTOCOL_NAMES = {socket.IPPROTO_ICMP: "ICMP", socket.IPPROTO_ICMPV6: "ICMPv6"} | {
    protocol.value: protocol.name for protocol in state.Protocol
}


def protocol_name(number: int) -> str:
    return _PROTOCOL_NAMES.get(number, str(number))


@lru_cache(4096)
def frontend_key(address: bytes, port: int, protocol: int) -> FrontendKey:
    """The frontend that a record's destination would be."""
    return FrontendKey(decode_address(address) or IPv6Address(address), port, state.Protocol(protocol))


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
    flags: int
    retransmits: int
    handshake_microseconds: int
    rule: int


# The header is the ring buffer's own, so that its content is passed on as it is.
RECORD = packer("struct flow_record", *Record._fields, header=8)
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


class EdgeKey(NamedTuple):
    """`struct edge_key` of bpf/lib/layout.h: who talked to whom, and with what outcome."""

    source: bytes
    destination: bytes
    backend: bytes
    destination_port: int
    backend_port: int
    protocol: int
    client: int
    outcome: int
    drop_reason: int
    rule: int
    masqueraded: int


class EdgeSums(NamedTuple):
    """`struct edge_sums` of bpf/lib/layout.h."""

    connections: int
    bytes: int
    unanswered: int
    ended_unanswered: int
    refused: int
    retransmits: int
    handshakes: int
    handshake_microseconds: int
    last_answered: int
    last_started: int
    last_seen: int


Edges = list[tuple[EdgeKey, EdgeSums]]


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

    def uncounted(self) -> int:
        """How many connections the edges have missed, as far as that is known."""

    def take_edges(self, *, count_open: bool) -> Edges:
        """Who has talked to whom since the last call. Only one thread may call it at a time.

        Without `count_open`, open connections may be left for later, if finding them is costly.
        """

    def totals(self) -> Totals: ...

    def fill(self) -> dict[str, Fill]:
        """The kernel tables that can run full, by name."""

    def memory(self) -> dict[str, int]:
        """The bytes of kernel memory in each BPF map."""
