"""Turns conntrack's entries into flow records and traffic sums. It does no I/O, and takes no lock."""

import socket
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from ipaddress import ip_address
from operator import attrgetter

from dataplane.address_kinds import AddressKinds
from dataplane.edge_table import EdgeTable
from dataplane.kernel.netfilter.conntrack import DESTINATION_NAT, SEEN_REPLY, SOURCE_NAT
from dataplane.kernel.netfilter.conntrack_events import Entry
from dataplane.limits import Limits
from dataplane.nftables.conntrack.ends import Ends, KnownFrontends, PackedFrontend, SumKey, classify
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
_CACHED_ENDS = 4096

AllowingRule = Callable[[bytes, bytes, int, int, int], int]  # by client, server, protocol, port and start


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
        self._frontends = KnownFrontends(limits.former_names)
        self._renew_cache()
        self.edges = EdgeTable(limits.edges)
        self.to_monotonic = 0
        self._sums: defaultdict[SumKey, list[int]] = defaultdict(lambda: [0] * len(Traffic._fields))
        self._summed: dict[int, bytes] = {}  # the counts of open flows that are in the sums already
        self._unseen: set[int] = set()
        self._ended_during_listing: set[int] | None = None
        self._durations, self._microseconds = [0] * 64, 0

    def set_address_kinds(self, address_kinds: AddressKinds) -> None:
        self.address_kinds = address_kinds
        self._renew_cache()

    def update_frontends(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        self._frontends.update(changes)
        self._renew_cache()

    def end(self, entry: Entry, reason: int, stop: int, last: int | None = None) -> bytes:
        """Sum an entry that was over at the time `stop`, and give its record.

        `reason` is 0 unless the backend deleted it. `last` is the time of its last packet, if that is known.
        """
        if not (ends := self._ends_of(entry)):
            return b""
        start = entry.start
        identity = entry.id ^ start
        if self._ended_during_listing is not None:
            self._ended_during_listing.add(identity)
        holds_port = entry.status & SOURCE_NAT != 0 and not ends.is_nodes_own
        last = last or self.timeouts.last_packet(entry, stop, holds_port)
        if last < start:  # here and below, `max` would take three times as long
            last = start
        self._add(ends, entry, self._summed.pop(identity, None), last, not entry.received_packets, ended=True)
        microseconds = (last - start) // 1000
        self._durations[microseconds.bit_length()] += 1
        self._microseconds += microseconds
        tcp_reason = _TCP_ENDS.get(entry.state) if entry.protocol == socket.IPPROTO_TCP else None
        reason = tcp_reason or reason or (EVICTED if entry.seconds_left else TIMEOUT)
        return self._record(entry, ends, last, reason)

    def describe_open(self, entry: Entry, now: int) -> bytes:
        """Returns the record of an open flow, or nothing if it is closed or is not reported."""
        if _is_closed(entry) or not (ends := self._ends_of(entry)):
            return b""
        return self._record(entry, ends, self.timeouts.last_packet(entry, now), OPEN)

    def is_reported(self, entry: Entry) -> bool:
        return self._ends_of(entry) is not None

    def is_of_client(self, entry: Entry) -> bool:
        """Whether it is a reported flow that the node itself did not open."""
        return (ends := self._ends_of(entry)) is not None and not ends.is_nodes_own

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
            if (before or len(self._summed) < self._most_summed) and (ends := self._ends_of(entry)):
                counts = self._summed[identity] = _COUNTS.pack(*_counters(entry), unanswered)
                if counts != before:
                    last = max(self.timeouts.last_packet(entry, now), entry.start)
                    self._add(ends, entry, before, last, unanswered, ended=False)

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

    def _renew_cache(self) -> None:
        """Replaces the cache. Clearing it would let another thread put an outdated answer back."""
        self._classify = lru_cache(_CACHED_ENDS)(partial(classify, self.address_kinds, self._frontends))

    def _ends_of(self, entry: Entry) -> Ends | None:
        """Returns None for a flow that is not reported."""
        if not (entry.start and entry.sent_packets):
            return None  # it began before conntrack was told to keep times and counts
        return self._classify(
            entry[:4],
            entry.destination_port,
            entry.reply_source_port,
            entry.protocol,
            entry.status & DESTINATION_NAT,
        )

    def _add(
        self, ends: Ends, entry: Entry, before: bytes | None, last: int, unanswered: bool, *, ended: bool
    ) -> None:
        counts: Iterable[int] = _counters(entry)
        was_unanswered, start = False, entry.start
        if before:  # someone may have zeroed the counters since
            *earlier, was_unanswered = _COUNTS.unpack(before)
            counts = (max(now - then, 0) for now, then in zip(counts, earlier, strict=True))
        elif start < self._since:
            return
        sent_packets, sent_bytes, received_packets, received_bytes = counts
        edge, sums = self.edges.sums_of(ends.edge_key), self._sums[ends.sum_key]
        if not before:
            edge[0] += 1
            sums[0] += 1
        edge[1] += sent_bytes + received_bytes
        if unanswered or was_unanswered:
            edge[2] += unanswered - was_unanswered
            edge[3] += unanswered and ended
        if ended and _was_refused(entry):
            edge[4] += 1
        started, seen = start + self.to_monotonic, last + self.to_monotonic
        if seen > edge[8] and not unanswered:
            edge[8] = seen
        if started > edge[9]:
            edge[9] = started
        if seen > edge[10]:
            edge[10] = seen
        sums[1] += sent_packets
        sums[2] += received_packets
        sums[3] += sent_bytes
        sums[4] += received_bytes

    def _record(self, entry: Entry, ends: Ends, last: int, reason: int) -> bytes:
        (
            _, _, _, _, source_port, destination_port, server_port, seen_port,
            protocol, _, _, _, _, start, _, sent_packets, sent_bytes, received_packets, received_bytes,
        ) = entry  # fmt: skip
        source, destination, server, seen_as, backend, backend_port, client, _, _, _ = ends
        translated = seen_as != source or seen_port != source_port
        start, last = start + self.to_monotonic, last + self.to_monotonic
        return RECORD.pack(
            start if start > 0 else 0,  # the wall clock may have been set since
            last if last > 0 else 0,
            sent_packets,
            sent_bytes,
            received_packets,
            received_bytes,
            source,
            destination,
            backend,
            seen_as if translated else b"",
            source_port,
            destination_port,
            backend_port,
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


def _traffic_key(dialled: PackedFrontend | None, protocol: int, client: int) -> TrafficKey:
    frontend = FrontendKey(ip_address(dialled[0]), dialled[1], Protocol(protocol)) if dialled else None
    return TrafficKey(frontend, protocol, CLIENTS[client])
