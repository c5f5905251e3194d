"""Turns conntrack's entries into flow records and traffic sums. It does no I/O, and takes no lock."""

import socket
import struct
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from ipaddress import ip_address
from operator import attrgetter

from dataplane.address_kinds import CLIENT_AT, NODE, POD, AddressKinds
from dataplane.addresses import NO_ADDRESS, PREFIX_BY_SIZE
from dataplane.edge_table import EdgeTable, Fields
from dataplane.kernel.netfilter.conntrack import DESTINATION_NAT, SEEN_REPLY, SOURCE_NAT
from dataplane.kernel.netfilter.conntrack_events import (
    Entry,
)
from dataplane.limits import Limits
from dataplane.nftables.conntrack.timeouts import TCP_CLOSE, TCP_TIME_WAIT, Timeouts
from dataplane.observation import CLIENTS, END_REASONS, RECORD, REFUSED, Histogram, Traffic, TrafficKey
from dataplane.state import Frontend, FrontendKey, Protocol

OPEN, CLOSED, RESET, TIMEOUT, EVICTED = map(
    END_REASONS.index, ("open", "closed", "reset", "timeout", "evicted")
)

_TCP_ENDS = {TCP_TIME_WAIT: CLOSED, TCP_CLOSE: RESET}
_COUNTS = struct.Struct("=4Q?")  # the counters, and whether the flow counts as unanswered
_ANSWER_PATIENCE = 10**9  # nanoseconds, after which an open flow without a reply counts as unanswered
_counters = attrgetter("sent_packets", "sent_bytes", "received_packets", "received_bytes")

PackedFrontend = tuple[bytes, int, int]  # address, port, protocol
AllowingRule = Callable[[bytes, bytes, int, int, int], int]  # by client, server, protocol, port and start
_SumKey = tuple[PackedFrontend | None, int, int]  # frontend, protocol, client


class Connections:
    """Makes the record of each pod's or Service's flow, and sums their traffic by frontend and by edge.

    Conntrack's times are of the wall clock, and `to_monotonic` is what must be added to them.

    What a flow carried before it is first seen is not summed if it began before `since`, as an earlier
    agent may have summed it.
    """

    def __init__(
        self,
        address_kinds: AddressKinds,
        timeouts: Timeouts,
        since: int,
        limits: Limits,
        allowing_rule: AllowingRule,
    ) -> None:
        self._allowing_rule = allowing_rule
        self._since, self._most_summed = since, limits.netlink_counted_flows
        self.address_kinds, self.timeouts = address_kinds, timeouts
        self.frontends = KnownFrontends(limits.former_names)
        self.edges = EdgeTable(limits.edges)
        self.to_monotonic = 0
        self._sums: defaultdict[_SumKey, list[int]] = defaultdict(lambda: [0] * len(Traffic._fields))
        self._summed: dict[int, bytes] = {}  # the counts of open flows that are in the sums already
        self._unseen: set[int] = set()
        self._ended_during_listing: set[int] | None = None
        self._durations, self._microseconds = [0] * 64, 0

    def end(self, entry: Entry, reason: int, stop: int, last: int | None = None) -> bytes:
        """Sum an entry that was over at the time `stop`, and give its record.

        `reason` is 0 unless the backend deleted it. `last` is the time of its last packet, if that is known.
        """
        if not (key := self._sum_key(entry)):
            return b""
        start = entry.start
        identity = entry.id ^ start
        if self._ended_during_listing is not None:
            self._ended_during_listing.add(identity)
        holds_port = bool(entry.status & SOURCE_NAT) and self.address_kinds[entry.source] != NODE
        last = last or self.timeouts.last_packet(entry, stop, holds_port)
        if last < start:  # here and below, `max` would take three times as long
            last = start
        self._add(key, entry, self._summed.pop(identity, None), last, not entry.received_packets, ended=True)
        microseconds = (last - start) // 1000
        self._durations[microseconds.bit_length()] += 1
        self._microseconds += microseconds
        tcp_reason = _TCP_ENDS.get(entry.state) if entry.protocol == socket.IPPROTO_TCP else None
        reason = tcp_reason or reason or (EVICTED if entry.seconds_left else TIMEOUT)
        return self._record(entry, key, last, reason)

    def describe_open(self, entry: Entry, now: int) -> bytes:
        """Returns the record of an open flow, or nothing if it is closed or is not reported."""
        if _is_closed(entry) or not (key := self._sum_key(entry)):
            return b""
        return self._record(entry, key, self.timeouts.last_packet(entry, now), OPEN)

    def is_reported(self, entry: Entry) -> bool:
        return self._sum_key(entry) is not None

    def is_of_client(self, entry: Entry) -> bool:
        """Whether it is a reported flow that the node itself did not open."""
        return self.address_kinds[entry.source] != NODE and self.is_reported(entry)

    def begin_listing(self) -> None:
        """Starts a pass over all open flows, which `count_open` gets in parts."""
        self._unseen, self._ended_during_listing = set(self._summed), set()

    def count_open(self, entries: Iterable[Entry], now: int) -> None:
        """Sums what these flows have carried since the last listing. Some may have ended meanwhile."""
        for entry in entries:
            identity = entry.id ^ entry.start
            self._unseen.discard(identity)
            if _is_closed(entry) or identity in (self._ended_during_listing or ()):
                continue
            unanswered = not entry.received_packets
            if unanswered and now - entry.start <= _ANSWER_PATIENCE:
                continue  # it is summed once that is known, as in bpf/lib/account.h
            before = self._summed.get(identity)
            if (before or len(self._summed) < self._most_summed) and (key := self._sum_key(entry)):
                counts = self._summed[identity] = _COUNTS.pack(*_counters(entry), unanswered)
                if counts != before:
                    last = max(self.timeouts.last_packet(entry, now), entry.start)
                    self._add(key, entry, before, last, unanswered, ended=False)

    def end_listing(self, complete: bool) -> None:
        """Forgets the flows that a complete listing did not show, whose end events must have been lost.

        Call it after the waiting events are read.
        """
        for identity in self._unseen if complete else ():
            self._summed.pop(identity, None)
        self._unseen, self._ended_during_listing = set(), None

    def take_traffic(self) -> dict[TrafficKey, Traffic]:
        traffic = {_traffic_key(*key): Traffic(*sums) for key, sums in self._sums.items()}
        self._sums.clear()
        return traffic

    def durations(self) -> Histogram:
        return Histogram(list(self._durations), self._microseconds)

    def _sum_key(self, entry: Entry) -> _SumKey | None:
        """Returns what the flow's traffic is summed under, or None for a flow that is not reported."""
        if not (entry.start and entry.sent_packets):
            return None  # it began before conntrack was told to keep times and counts
        address_kinds, protocol = self.address_kinds, entry.protocol
        kind = address_kinds[entry.source]
        if (
            entry.status & DESTINATION_NAT
            and (dialled := (entry.destination, entry.destination_port, protocol)) in self.frontends
        ):
            # Port 0 is how the node's own datagram is refused, which has a record already.
            return (dialled, protocol, CLIENT_AT[kind]) if entry.reply_source_port else None
        if kind == POD or address_kinds[entry.reply_source] == POD:
            return None, protocol, CLIENT_AT[kind]
        return None

    def _add(
        self, key: _SumKey, entry: Entry, before: bytes | None, last: int, unanswered: bool, *, ended: bool
    ) -> None:
        counts: Iterable[int] = _counters(entry)
        was_unanswered = False
        if before:  # someone may have zeroed the counters since
            *earlier, was_unanswered = _COUNTS.unpack(before)
            counts = (max(now - then, 0) for now, then in zip(counts, earlier, strict=True))
        elif entry.start < self._since:
            return
        sent_packets, sent_bytes, received_packets, received_bytes = counts
        edge = self.edges.sums_of(_edge_key(entry, key))
        edge[0] += not before
        edge[1] += sent_bytes + received_bytes
        edge[2] += unanswered - was_unanswered
        if ended:
            edge[3] += unanswered
            edge[4] += _was_refused(entry)
        started, seen = entry.start + self.to_monotonic, last + self.to_monotonic
        if seen > edge[-3] and not unanswered:
            edge[-3] = seen
        if started > edge[-2]:
            edge[-2] = started
        if seen > edge[-1]:
            edge[-1] = seen
        sums = self._sums[key]
        sums[0] += not before
        sums[1] += sent_packets
        sums[2] += received_packets
        sums[3] += sent_bytes
        sums[4] += received_bytes

    def _record(self, entry: Entry, key: _SumKey, last: int, reason: int) -> bytes:
        (
            source, destination, server, seen_as, source_port, destination_port, server_port, seen_port,
            _, _, _, _, _, start, _, sent_packets, sent_bytes, received_packets, received_bytes,
        ) = entry  # fmt: skip
        frontend, protocol, client = key
        prefix = PREFIX_BY_SIZE[len(source)]
        translated = seen_as != source or seen_port != source_port
        source, server = prefix + source, prefix + server
        start, last = start + self.to_monotonic, last + self.to_monotonic
        return RECORD.pack(
            start if start > 0 else 0,  # the wall clock may have been set since
            last if last > 0 else 0,
            sent_packets,
            sent_bytes,
            received_packets,
            received_bytes,
            source,
            prefix + destination,
            server if frontend else b"",
            prefix + seen_as if translated else b"",
            source_port,
            destination_port,
            server_port if frontend else 0,
            seen_port if translated else 0,
            protocol,
            client,
            0,
            reason,
            0,
            REFUSED if _was_refused(entry) else 0,
            0,
            0,
            self._allowing_rule(source, server, protocol, server_port, start),
        )


def _is_closed(entry: Entry) -> bool:
    return entry.protocol == socket.IPPROTO_TCP and entry.state in _TCP_ENDS


def _was_refused(entry: Entry) -> bool:
    """Whether a reset answered the SYN. Conntrack then counts that packet, but not as a reply."""
    return (
        not entry.status & SEEN_REPLY and entry.received_packets > 0 and entry.protocol == socket.IPPROTO_TCP
    )


def _edge_key(entry: Entry, key: _SumKey) -> Fields:
    source, destination, server, seen_as, _, destination_port, server_port, _ = entry[:8]
    frontend, protocol, client = key
    prefix = PREFIX_BY_SIZE[len(source)]
    backend, backend_port = (prefix + server, server_port) if frontend else (NO_ADDRESS, 0)
    return (
        prefix + source, prefix + destination, backend, destination_port, backend_port, protocol, client,
        0, 0, 0, seen_as != source,
    )  # fmt: skip


def _traffic_key(dialled: PackedFrontend | None, protocol: int, client: int) -> TrafficKey:
    frontend = FrontendKey(ip_address(dialled[0]), dialled[1], Protocol(protocol)) if dialled else None
    return TrafficKey(frontend, protocol, CLIENTS[client])


class KnownFrontends:
    """The frontends, by which we tell our translations from others': an end event lacks the flow's labels.

    Flows outlive their Service, so the last ones that were removed still count.
    """

    def __init__(self, most_removed: int) -> None:
        self._most_removed = most_removed
        self._present: set[PackedFrontend] = set()
        self._removed: OrderedDict[PackedFrontend, None] = OrderedDict()

    def update(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        for key, frontend in changes.items():
            dialled = key.address.packed, key.port, key.protocol.value
            if frontend:
                self._present.add(dialled)
            elif dialled in self._present:
                self._removed[dialled] = None
                self._present.remove(dialled)
        while len(self._removed) > self._most_removed:
            self._removed.popitem(last=False)

    def __contains__(self, dialled: PackedFrontend) -> bool:
        return dialled in self._present or dialled in self._removed
