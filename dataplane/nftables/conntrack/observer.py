"""Makes flow records and counters out of conntrack's events and nflog."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from itertools import islice

from dataplane import overflows
from dataplane.address_kinds import AddressKinds, Shape
from dataplane.drops.counters import DropCounters, denials_among
from dataplane.drops.log import DropLog
from dataplane.drops.rules import RATE_LIMITED
from dataplane.kernel.netfilter import conntrack, nfnetlink, readback
from dataplane.kernel.netfilter.conntrack_events import (
    Entry,
    EntryDecoder,
)
from dataplane.kernel.tags import SERVICE_TABLE_NAME
from dataplane.limits import Limits
from dataplane.nftables.conntrack.client_limit import ClientLimiter
from dataplane.nftables.conntrack.connections import Connections
from dataplane.nftables.conntrack.garbage import CollectionSchedule, GarbageCollector
from dataplane.nftables.conntrack.missed_flows import MissedFlows
from dataplane.nftables.conntrack.time_wait import TimeWaitScanner
from dataplane.nftables.conntrack.timeouts import Timeouts
from dataplane.nftables.ruleset.names import FLOWS_BEGUN, NO_AFFINITY
from dataplane.observation import DROP_REASONS, Edges, Fill, Histogram, Totals, Traffic, TrafficKey
from dataplane.policy import spec as policy_spec
from dataplane.policy.names.address_sets import AddressSets
from dataplane.problems import Problems
from dataplane.state import Frontend, FrontendKey, LocalNode

SYSCTLS = {f"netfilter/nf_conntrack_{name}": "1" for name in ("acct", "timestamp", "events")}

_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.1, 0.5
_REFRESH_SECONDS, _RECOUNT_SECONDS = 5.0, 300.0
_BATCH = 2048
_MOST_BATCHES = 32  # more than a full socket holds, yet an end to reading in a flood
_CONNTRACK_IS_FULL = (
    "the kernel's conntrack table is full, so new connections may be dropped; "
    "raise net.netfilter.nf_conntrack_max"
)
_OBSERVE = "observe flows"


class NetlinkObserver:
    """The netlink backend's source of flow records, drop records and traffic counts.

    Its thread polls, since being woken for each event would cost the packet that caused it.
    """

    def __init__(
        self,
        problems: Problems,
        limits: Limits,
        node: LocalNode,
        tcp_timeouts: dict[str, int],
        missed_flows: MissedFlows,
        learned: AddressSets,
    ) -> None:
        self._learned = learned
        self._problems, self._tcp_timeouts, self._missed_flows = problems, tcp_timeouts, missed_flows
        self._limits = limits
        self._connections = Connections(
            AddressKinds(node, {}), Timeouts(tcp_timeouts), time.time_ns(), limits, learned.allowing_rule
        )
        self._policy_counters = DropCounters(policy_spec.TABLE_NAME)
        self._counters = [DropCounters(SERVICE_TABLE_NAME), self._policy_counters]
        self._garbage_collector, self._time_wait = GarbageCollector(), TimeWaitScanner(limits)
        self.client_limiter = ClientLimiter()
        self._drop_log = DropLog(problems)
        self._clients_without_affinity = overflows.OverflowCounter(
            "netlink_affinities",
            "too many clients have an affinity, so new ones get none; "
            f"raise {limits.flag('netlink_affinities')}",
        )
        self._event_decoder, self._listing_decoder = EntryDecoder(nfnetlink.HEADER_SIZE), EntryDecoder(0)
        self._events: nfnetlink.Listener | None = None
        self._deliver: Callable[[bytes], None] = lambda records: None
        self._conntrack_capacity = self._events_read = self._events_lost_before_closing = 0
        self._lock, self._listing_lock = threading.Lock(), threading.Lock()
        self._stopping, self._knows_cluster = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def set_cluster(self, node: LocalNode, peers: Mapping[Shape, Container[int]]) -> None:
        """Takes the addresses by which flows are classified.

        Events wait in their sockets until the first call, by when all frontends must be known too.
        """
        self._connections.set_address_kinds(AddressKinds(node, peers))
        self._knows_cluster.set()

    def update_frontends(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        self._connections.update_frontends(changes)

    def refresh(self) -> None:
        """Reads the node's timeouts again, and the tables' counters, which are lost if a table is deleted."""
        self._connections.timeouts = Timeouts(self._tcp_timeouts)
        with suppress(FileNotFoundError):  # until our table has loaded conntrack
            self._conntrack_capacity = conntrack.capacity()
        with self._lock:
            self._clients_without_affinity.update(self._read_counters().get(NO_AFFINITY, 0))

    def start(self, deliver: Callable[[bytes], None]) -> None:
        self._deliver = deliver
        with suppress(OSError):  # `_listen` tells of a kernel that will not answer
            self._time_wait.skip_present()
        self._listen()
        self._thread = threading.Thread(target=self._run, name="flows", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread:
            self._thread.join()
        with suppress(OSError):
            self.collect()
            self._report_closed(self._time_wait.take_all)
        self._missed_flows.save(self._accounted())
        with self._lock:
            self._drop_log.close()
            if self._events:
                self._events_lost_before_closing += self._events.overflows()
                self._events.close()
                self._events = None

    def collect(self) -> None:
        """Deliver the records of all that has ended or expired by now."""
        self._read()
        self._garbage_collector.reap()
        self._read()
        if not self._listing_lock.locked():
            self._report_closed(self._time_wait.take_recent)

    def open_flows(self) -> bytes:
        now = self._set_clock()
        entries = map(self._listing_decoder.decode, conntrack.all_messages())
        return b"".join(self._connections.describe_open(entry, now) for entry in entries)

    def take_traffic(self) -> dict[TrafficKey, Traffic]:
        if not self._knows_cluster.is_set():
            return {}
        with self._listing_lock:
            self._count_open_flows()
            with self._lock:
                return self._connections.take_traffic()

    def uncounted(self) -> int:
        with self._lock:
            return self._lost()

    def take_edges(self, *, count_open: bool) -> Edges:
        if count_open and self._knows_cluster.is_set():
            self._report_closed(self._time_wait.take_recent)
            with self._listing_lock:
                self._count_open_flows()
        else:
            self._read()
        with self._lock:
            return self._connections.edges.take()

    def totals(self) -> Totals:
        if self._learned.is_in_use:  # only their records tell which counted packets were no denials
            self._read()
        with self._lock:
            counts = self._read_counters()
            return Totals(
                drops={reason: counts.get(reason, 0) for reason in DROP_REASONS},
                lost={
                    "buffer_full": self._lost(),
                    "rate_limit": counts.get(RATE_LIMITED, 0),
                    "agent_down": self._missed_flows.missed,
                },
                durations=self._connections.durations(),
                handshakes=Histogram([0] * 64, 0),
                denials=denials_among(counts),
            )

    def fill(self) -> dict[str, Fill]:
        return {"conntrack": Fill(conntrack.count(), conntrack.capacity())}

    def memory(self) -> dict[str, int]:
        return {}

    def _run(self) -> None:
        schedule, refresh_due, events_noted = CollectionSchedule(), 0.0, 0
        has_room, recount_due = True, 0.0
        while not self._stopping.wait(_IDLE_POLL_SECONDS if schedule.is_idle and has_room else _POLL_SECONDS):
            try:
                self._read()
                now = time.monotonic()
                ended, events_noted = self._events_read - events_noted, self._events_read
                flows = conntrack.count()
                has_room = self._check_room(flows)
                if schedule.is_due(now, flows, ended):
                    self.collect()
                self._missed_flows.save(self._accounted())
                if now >= recount_due and self._knows_cluster.is_set():
                    recount_due = now + _RECOUNT_SECONDS
                    self._recount()
                if now >= refresh_due:
                    refresh_due = now + _REFRESH_SECONDS
                    self._read()  # only their records tell which counted packets were no denials
                    self.refresh()
                    self._listen()
            except OSError as error:
                self._problems.set(_OBSERVE, f"cannot {_OBSERVE}: {error}")

    def _recount(self) -> None:
        begun, now = readback.counters(SERVICE_TABLE_NAME).get(FLOWS_BEGUN, 0), time.time_ns()
        still_open = sum(
            entry.start <= now
            and self._connections.is_reported(entry)
            and not self._time_wait.was_taken(entry)
            for entry in map(self._listing_decoder.decode, conntrack.all_messages())
        )
        self._read()
        self._missed_flows.recount(begun, still_open, self._accounted())

    def _accounted(self) -> int:
        """Returns how many ends of flows this agent has recorded or counted as lost."""
        with self._lock:
            overflowed = self._events.overflows() if self._events else 0
            return sum(self._connections.durations().buckets) + overflowed

    def _check_room(self, flows: int) -> bool:
        """Warns of a full conntrack and limits clients. Returns False once conntrack is half full."""
        if is_half_full := 0 < self._conntrack_capacity < 2 * flows:
            self._conntrack_capacity = conntrack.capacity()  # it may just have been raised
        if 0 < self._conntrack_capacity <= flows:
            overflows.note("conntrack", _CONNTRACK_IS_FULL)
        if self._knows_cluster.is_set():
            self.client_limiter.check(flows, self._conntrack_capacity, self._connections.is_of_client)
        return not is_half_full

    def _listen(self) -> None:
        """Open whichever socket is not open yet."""
        try:
            self._events = self._events or conntrack.listen_to_ends(self._limits.netlink_events_bytes)
            self._problems.clear(_OBSERVE)
        except OSError as error:
            self._problems.set(_OBSERVE, f"cannot {_OBSERVE}: {error}")
        self._drop_log.listen()

    def _read(self) -> None:
        """Delivers the records of the end events and logged drops that wait in the sockets."""
        for _ in range(_MOST_BATCHES if self._knows_cluster.is_set() else 0):
            with self._lock:
                ends = self._events.take(_BATCH) if self._events else []
                dropped = self._drop_log.take(_BATCH, self._connections.address_kinds)
                if not ends and not dropped:
                    return
                self._events_read += len(ends)
                drops = self._learned.without_early_denials(dropped, self._policy_counters)
                self._connections.edges.add_drops(drops)
                if records := self._records_of(ends) + drops:
                    self._deliver(records)

    def _records_of(self, ends: list[bytes]) -> bytes:
        self._set_clock()
        end, reason_of, was_reported = (
            self._connections.end,
            conntrack.reason_of_deletion,
            self._time_wait.forget,
        )
        entries = zip(ends, map(self._event_decoder.decode, ends), strict=True)
        return b"".join(
            [
                end(entry, reason_of(message), entry.stop)
                for message, entry in entries
                if not was_reported(entry)
            ]
        )

    def _report_closed(self, take: Callable[[], list[tuple[Entry, int | None]]]) -> None:
        """Delivers the records of the closed connections that `take` finds in TIME_WAIT.

        It excludes a listing, which could read the end event of an entry that is just being taken.
        """
        with self._listing_lock:
            closed = take() if self._knows_cluster.is_set() else []
            with self._lock:
                now = self._set_clock()
                if records := b"".join([self._connections.end(entry, 0, now, fin) for entry, fin in closed]):
                    self._deliver(records)

    def _count_open_flows(self) -> None:
        """Sums the traffic of all open flows, a batch at a time, so that events are read meanwhile."""
        complete = False
        with self._lock:
            self._connections.begin_listing()
        try:
            messages = conntrack.all_messages()
            while entries := list(map(self._listing_decoder.decode, islice(messages, _BATCH))):
                with self._lock:
                    self._connections.count_open(entries, self._set_clock())
            self._read()
            complete = True
        finally:
            with self._lock:
                self._connections.end_listing(complete)

    def _read_counters(self) -> Counter[str]:
        return sum((Counter(table.read()) for table in self._counters), Counter())

    def _set_clock(self) -> int:
        """Updates the offset between the two clocks, and returns the wall clock's time."""
        now = time.time_ns()
        self._connections.to_monotonic = time.monotonic_ns() - now
        return now

    def _lost(self) -> int:
        events = self._events_lost_before_closing + (self._events.overflows() if self._events else 0)
        return events + self._drop_log.lost()
