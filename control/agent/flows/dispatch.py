"""Hands the observer's flow records to their readers. Records stay raw until somebody reads them."""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from control.agent.flows.backlog import Backlog
from control.agent.flows.formatter import Formatter
from control.agent.flows.kernel_losses import KernelLosses
from control.agent.flows.log import BEHIND, IDLE_SECONDS, RECORDS_AT_ONCE, UNWRITABLE, FlowLog
from control.agent.flows.selection import Selection
from control.agent.flows.sinks import open_sink
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import Options
from control.defaults import FLOW_LOSSES_FILE
from dataplane.errors import DataplaneError
from dataplane.layout import packer
from dataplane.observation import RECORD, Observer
from dataplane.problems import Problems

# After a restart the kernel has records at once, but the Pods and Services that name them are not read yet.
_WAIT_FOR_NAMES_SECONDS = 2.0
_STARTED = packer("struct flow_record", "started", header=8)


class Flows:
    """Copies each batch of records to the recent history, the flow log and every `dpctl flows --follow`.

    Only the loop's thread may call `observe` and `stop`. Any thread may call the rest.
    """

    def __init__(self, options: Options, formatter: Formatter, problems: Problems) -> None:
        self._formatter = formatter
        self._observer: Observer | None = None
        self._recent = Backlog(options.limits.recent_records)
        self._backlogs, self._most_waiting = [self._recent], options.limits.waiting_records
        self._lock = threading.Lock()
        self._state_file = options.state_dir / FLOW_LOSSES_FILE
        self._losses_for_log = KernelLosses({})
        self._log: FlowLog | None = None
        if options.flow_log:
            try:
                sink = open_sink(options.flow_log, options.flow_log_max_size, options.flow_log_max_files)
            except OSError as error:
                raise FlagError(f"--flow-log {options.flow_log}: {error.strerror}") from None
            self._backlogs.append(backlog := Backlog(self._most_waiting))
            self._log = FlowLog(
                sink,
                backlog,
                self._formatter,
                lambda: self._new_kernel_losses(self._losses_for_log),
                problems,
            )
        else:
            self._state_file.unlink(missing_ok=True)

    def observe(self, observer: Observer) -> None:
        """Take records from this observer, and stop that of the previous backend."""
        if observer is (former := self._observer):
            return
        if former:
            former.stop()
        observer.start(self.deliver)
        self._observer = observer
        if self._log and not former:
            self._losses_for_log = KernelLosses(self._kernel_totals() or {}, self._state_file)
            self._log.start(_WAIT_FOR_NAMES_SECONDS)

    def stop(self) -> None:
        if self._observer:
            self._observer.stop()
        if self._log:
            self._log.stop()

    def recent(self, count: int) -> list[dict[str, Any]]:
        """Return the last `count` records, oldest first."""
        raw = self._recent.peek()
        return list(map(json.loads, self._formatter.lines(raw[max(0, len(raw) - count * RECORD.size) :])))

    def lost(self) -> dict[str, int]:
        """Count the records that reached the agent but not its log, by cause. The counts only grow."""
        return self._log.lost() if self._log else {BEHIND: 0, UNWRITABLE: 0}

    def stream_recent(self, /, **query: object) -> Iterator[bytes]:
        """Yield the lines of the records that a FlowQuery asks for, and an empty line."""
        return Selection(self._formatter, query).past(self._recent.peek())

    def stream_active(self, /, **query: object) -> Iterator[bytes]:
        if self._observer is None:
            raise DataplaneError("the agent has no backend yet; `dpctl status` says why")
        selection = Selection(self._formatter, query)
        return selection.past(_by_start(self._observer.open_flows()))

    def follow(self, /, **query: object) -> Iterator[bytes]:
        """Yield the recent records, an empty line, and then records and losses as they come."""
        return self._follow(Selection(self._formatter, query))

    def _follow(self, selection: Selection) -> Iterator[bytes]:
        backlog, losses = Backlog(self._most_waiting), KernelLosses(self._kernel_totals() or {})
        with self._lock:  # so that no record is sent twice or skipped
            recent = self._recent.peek()
            self._backlogs.append(backlog)
        try:
            yield from selection.past(recent)
            yield from self._live(selection, backlog, losses)
        finally:
            with self._lock:
                self._backlogs.remove(backlog)

    def _live(self, selection: Selection, backlog: Backlog, losses: KernelLosses) -> Iterator[bytes]:
        since, due = time.monotonic_ns(), 0.0
        while taken := backlog.take(RECORDS_AT_ONCE, IDLE_SECONDS):
            missed, batch = taken
            lost = Counter(follower_behind=missed)
            if time.monotonic() >= due:
                due = time.monotonic() + IDLE_SECONDS
                lost.update(self._new_kernel_losses(losses))
            if +lost:
                yield self._formatter.loss_line(+lost, since).encode()
            since = time.monotonic_ns()
            # Only by writing something does the agent notice that a follower has left.
            yield selection.matching(batch) or b"\n"

    def deliver(self, batch: bytes) -> None:
        with self._lock:
            for backlog in self._backlogs:
                backlog.put(batch)

    def _new_kernel_losses(self, losses: KernelLosses) -> dict[str, int]:
        totals = self._kernel_totals()
        return {} if totals is None else losses.take_new(totals)

    def _kernel_totals(self) -> dict[str, int] | None:
        with suppress(DataplaneError, OSError):  # the totals only grow, so the next reading makes up for it
            return self._observer.totals().lost if self._observer else {}
        return None


def _by_start(raw: bytes) -> bytes:
    records = (raw[start : start + RECORD.size] for start in range(0, len(raw), RECORD.size))
    return b"".join(sorted(records, key=_STARTED.unpack))
