"""What the table drops: records from nflog, and totals from its counters."""

import socket
import time

from dataplane.nftables import nflog, readback
from dataplane.nftables.connections import PREFIX_BY_SIZE
from dataplane.nftables.places import CLIENT_AT, POD, Places
from dataplane.node.nlmsg import text
from dataplane.node.tags import POD_LINK_PREFIX
from dataplane.observation import DROP_REASONS, OUTCOMES, RECORD, Record
from dataplane.state import Protocol

_ECHO_REQUESTS = {(socket.IPPROTO_ICMP, b"\x08"), (socket.IPPROTO_ICMPV6, b"\x80")}


def record_of(message: bytes, places: Places) -> bytes:
    """Nothing for a packet that someone else logs to our group."""
    parts = nflog.parts_of(message)
    outcome, _, reason = text(parts.get(nflog.PREFIX)).partition(" ")
    if outcome not in OUTCOMES or reason not in DROP_REASONS:
        return b""
    source, destination, protocol, length, transport = nflog.split(parts.get(nflog.PAYLOAD, b""))
    source_port, destination_port = _ports(protocol, transport)
    prefix, now = PREFIX_BY_SIZE[len(source)], time.monotonic_ns()
    record = Record(
        started=now,
        ended=now,
        sent_packets=1,
        sent_bytes=length,
        received_packets=0,
        received_bytes=0,
        source=prefix + source,
        destination=prefix + destination,
        backend=b"",
        translated_source=b"",
        source_port=source_port,
        destination_port=destination_port,
        backend_port=0,
        translated_source_port=0,
        protocol=protocol,
        client=CLIENT_AT[POD if _is_from_pod(parts) else places[source]],
        outcome=OUTCOMES.index(outcome),
        end_reason=0,
        drop_reason=DROP_REASONS.index(reason),
        rule=0,
    )
    return RECORD.pack(*record)


class Counters:
    """The table's, by name. They go on growing when someone deletes the table."""

    def __init__(self) -> None:
        self._last: dict[str, int] = {}
        self._totals: dict[str, int] = {}

    def read(self) -> dict[str, int]:
        now = readback.counters()
        for name, count in now.items():
            last = self._last.get(name, 0)
            self._totals[name] = self._totals.get(name, 0) + (count - last if count >= last else count)
        self._last = now
        return dict(self._totals)


def _is_from_pod(parts: dict[int, bytes]) -> bool:
    """By the link, since the source may be forged."""
    try:
        return socket.if_indextoname(int.from_bytes(parts[nflog.INPUT_LINK], "big")).startswith(
            POD_LINK_PREFIX
        )
    except (KeyError, OSError):
        return False


def _ports(protocol: int, header: bytes) -> tuple[int, int]:
    if protocol in tuple(Protocol):
        return int.from_bytes(header[:2], "big"), int.from_bytes(header[2:4], "big")
    return int.from_bytes(header[4:6], "big") if (protocol, header[:1]) in _ECHO_REQUESTS else 0, 0
