"""Writes the flow log, and accounts for each record that could not be written."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping

from control.agent.flows.backlog import Backlog
from control.agent.flows.formatter import Formatter
from control.agent.flows.sinks import Sink
from dataplane.problems import Problems

log = logging.getLogger(__name__)

BEHIND, UNWRITABLE = "log_behind", "log_unwritable"
RECORDS_AT_ONCE = 512  # about 2 ms of formatting
IDLE_SECONDS = 1.0
_STOP_SECONDS = 3.0


class FlowLog:
    """The thread that formats a backlog's records and writes them to a sink.

    `kernel_losses` returns the kernel's losses since it was last called.
    """

    def __init__(
        self,
        sink: Sink,
        backlog: Backlog,
        formatter: Formatter,
        kernel_losses: Callable[[], Mapping[str, int]],
        problems: Problems,
    ) -> None:
        self._sink, self._backlog, self._formatter = sink, backlog, formatter
        self._kernel_losses, self._problems = kernel_losses, problems
        self._unwritable = 0
        self._unreported: Counter[str] = Counter()
        self._reported_until = time.monotonic_ns()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, delay: float = 0) -> None:
        self._thread = threading.Thread(target=self._run, args=(delay,), name="flow-log", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Write the records that still wait, and end the thread. A stalled sink is not waited for long."""
        self._stopping.set()
        self._backlog.close()
        if self._thread:
            self._thread.join(_STOP_SECONDS)
            if self._thread.is_alive():
                log.warning("the flow log is stalled, so %d or more records are lost", len(self._backlog))
        if unreported := self._unreported.total():
            log.warning("the flow log could not be told of %d lost records", unreported)

    def lost(self) -> dict[str, int]:
        return {BEHIND: self._backlog.missed, UNWRITABLE: self._unwritable}

    def _run(self, delay: float) -> None:
        self._stopping.wait(delay)
        due = 0.0
        while taken := self._backlog.take(RECORDS_AT_ONCE, IDLE_SECONDS):
            missed, batch = taken
            self._unreported[BEHIND] += missed
            if time.monotonic() >= due:
                due = time.monotonic() + IDLE_SECONDS
                self._report_losses()
            if unwritten := self._write("".join(self._formatter.lines(batch))):
                self._unwritable += unwritten
                self._unreported[UNWRITABLE] += unwritten
        self._report_losses()

    def _report_losses(self) -> None:
        self._unreported.update(self._kernel_losses())
        if (lost := +self._unreported) and self._write(self._formatter.loss_line(lost, self._reported_until)):
            return
        self._unreported.clear()
        self._reported_until = time.monotonic_ns()

    def _write(self, text: str) -> int:
        """Write the lines, and return how many of them could not be written."""
        if not (lines := text.encode()):
            return 0
        try:
            while lines:
                lines = lines[self._sink.write(lines) :]
        except OSError as error:
            self._problems.set("flow log", f"cannot write the flow log, so records are lost: {error}")
            return lines.count(b"\n")
        self._problems.clear("flow log")
        return 0
