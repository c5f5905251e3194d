"""Turns the dropped packets that our tables send to nflog into flow records."""

import socket
import time

from dataplane.address_kinds import CLIENT_AT, POD, AddressKinds
from dataplane.addresses import PREFIX_BY_SIZE
from dataplane.drops.rules import DIALLED, LOG_GROUP, REPLY
from dataplane.kernel.netfilter import nflog, nfnetlink
from dataplane.kernel.nlmsg import text
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.observation import DROP_REASONS, OUTCOMES, RECORD, Record
from dataplane.problems import Problems
from dataplane.state import Protocol

_ECHO_REQUESTS = {(socket.IPPROTO_ICMP, b"\x08"), (socket.IPPROTO_ICMPV6, b"\x80")}
_ECHO_REPLIES = {(socket.IPPROTO_ICMP, b"\x00"), (socket.IPPROTO_ICMPV6, b"\x81")}
_LOG_DROPS = "log drops"
_MOST_UNPAIRED = 1024  # a full socket may lose the second of a pair


class DropLog:
    """Makes records of logged packets.

    A translated packet that policy denies is logged twice: first with its original destination, and then with
    the verdict.
    """

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._listener: nfnetlink.Listener | None = None
        self._lost_before_closing = 0
        self._dialled: dict[tuple[bytes, int, int], tuple[bytes, int]] = {}  # by client and protocol

    def listen(self) -> None:
        """Opens the nflog socket unless it is open. A failure is reported as a problem, so call it again."""
        try:
            self._listener = self._listener or nflog.listen(LOG_GROUP)
        except OSError as error:
            self._problems.set(_LOG_DROPS, f"cannot {_LOG_DROPS} through nflog group {LOG_GROUP}: {error}")
        else:
            self._problems.clear(_LOG_DROPS)

    def take(self, most: int, address_kinds: AddressKinds) -> list[bytes]:
        """Reads up to `most` packets, and returns an item for each: its record, or empty bytes."""
        messages = self._listener.take(most) if self._listener else []
        return [self._record_of(message, address_kinds) for message in messages]

    def lost(self) -> int:
        """Returns how many packets did not fit the socket."""
        return self._lost_before_closing + (self._listener.overflows() if self._listener else 0)

    def close(self) -> None:
        if self._listener:
            self._lost_before_closing = self.lost()
            self._listener.close()
            self._listener = None

    def _record_of(self, message: bytes, address_kinds: AddressKinds) -> bytes:
        """Returns a packet's record, or nothing for the first of a pair or for someone else's packet."""
        parts = nflog.parts_of(message)
        words = text(parts.get(nflog.PREFIX)).split(" ")
        source, destination, protocol, length, transport = nflog.split(parts.get(nflog.PAYLOAD, b""))
        is_reply = words[-1] == REPLY
        source_port, destination_port = _ports(protocol, transport, is_reply)
        if is_reply:
            source, destination = destination, source
        client, server = (source, source_port, protocol), (destination, destination_port)
        if words[0] == DIALLED:
            if len(self._dialled) >= _MOST_UNPAIRED:
                self._dialled.clear()
            self._dialled[client] = server
            return b""
        outcome, reason, rule = [*words, "", ""][:3]
        if outcome not in OUTCOMES or reason not in DROP_REASONS:
            return b""
        dialled = self._dialled.pop(client, None)
        prefix, now = PREFIX_BY_SIZE[len(source)], time.monotonic_ns()
        record = Record(
            started=now,
            ended=now,
            sent_packets=0 if is_reply else 1,
            sent_bytes=0 if is_reply else length,
            received_packets=1 if is_reply else 0,
            received_bytes=length if is_reply else 0,
            source=prefix + source,
            destination=prefix + (dialled or server)[0],
            backend=prefix + destination if dialled else b"",
            translated_source=b"",
            source_port=source_port,
            destination_port=(dialled or server)[1],
            backend_port=destination_port if dialled else 0,
            translated_source_port=0,
            protocol=protocol,
            client=CLIENT_AT[POD if not is_reply and _is_from_pod(parts) else address_kinds[source]],
            outcome=OUTCOMES.index(outcome),
            end_reason=0,
            drop_reason=DROP_REASONS.index(reason),
            flags=0,
            retransmits=0,
            handshake_microseconds=0,
            rule=int(rule) & 0xFFFFFFFF if rule.isdecimal() else 0,
        )
        return RECORD.pack(*record)


def _is_from_pod(parts: dict[int, bytes]) -> bool:
    """Says whether a packet came from a local pod. It goes by the link, since the source may be forged."""
    try:
        index = int.from_bytes(parts[nflog.INPUT_LINK], "big")
        return socket.if_indextoname(index).startswith(POD_LINK_PREFIX)
    except (KeyError, OSError):
        return False


def _ports(protocol: int, header: bytes, is_reply: bool) -> tuple[int, int]:
    """Returns the client's port and the server's. An echo's identifier counts as the client's port."""
    if protocol in tuple(Protocol):
        source, destination = int.from_bytes(header[:2], "big"), int.from_bytes(header[2:4], "big")
        return (destination, source) if is_reply else (source, destination)
    is_echo = (protocol, header[:1]) in (_ECHO_REPLIES if is_reply else _ECHO_REQUESTS)
    return int.from_bytes(header[4:6], "big") if is_echo else 0, 0
