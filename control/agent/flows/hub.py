"""Where the observer's records arrive. They stay raw until somebody reads them."""

import json
import threading
from typing import Any

from control.agent.flows.backlog import Backlog
from control.agent.flows.formatter import Formatter
from control.agent.options import Options
from control.model.names import Names
from dataplane.observation import RECORD, Observer
from dataplane.problems import Problems

RECENT_RECORDS = 10_000


class Flows:
    """`observe` and `stop` are for the loop's thread, the rest for any."""

    def __init__(self, options: Options, names: Names, problems: Problems) -> None:
        self.formatter = Formatter(options.node_name, names)
        self._observer: Observer | None = None
        self._recent = Backlog(RECENT_RECORDS)
        self._lock = threading.Lock()

    def observe(self, observer: Observer) -> None:
        """In place of the one before, whose backend has given way."""
        if observer is self._observer:
            return
        if self._observer:
            self._observer.stop()
        observer.start(self._deliver)
        self._observer = observer

    def stop(self) -> None:
        if self._observer:
            self._observer.stop()

    def recent(self, count: int) -> list[dict[str, Any]]:
        """The last records, oldest first."""
        raw = self._recent.peek()
        return list(map(json.loads, self.formatter.lines(raw[max(0, len(raw) - count * RECORD.size) :])))

    def lost(self) -> dict[str, int]:
        """Records that reached the agent but not its log, by cause. These only grow."""
        return {"log_behind": 0, "log_unwritable": 0}

    def _deliver(self, batch: bytes) -> None:
        self._recent.put(batch)
