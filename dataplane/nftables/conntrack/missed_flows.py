"""Counts the connections that ended while no agent listened, since conntrack keeps no events.

The table counts those that begin. What is neither open nor known to have ended was missed.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from dataplane import files

ENDED_FLOWS_FILE = "flow-tally.json"
_VERSION, _FILE_SIZE = 1, 64


class _Saved(files.Versioned):
    ended: int


class MissedFlows:
    """Works out `missed`, and keeps the number of ended flows in `file` for the next agent.

    The methods' `accounted` is how many ends this agent has recorded or counted as lost.
    """

    def __init__(self, file: Path | None) -> None:
        self.missed = 0
        self._file = file
        self._before: int | None = None  # how many had ended before this agent's first
        self._saved: int | None = None
        self._has_counted = False
        if file:
            with suppress(OSError, msgspec.DecodeError):
                self._before = files.decode(file.read_bytes(), _Saved, _VERSION).ended

    def recount(self, begun: int, still_open: int, accounted: int) -> None:
        """Compares the flows begun with those open and ended.

        Only the first call can show a loss. Later ones correct drift, as from a deleted table.
        """
        before = begun - still_open - accounted
        if not self._has_counted and self._before is not None:
            self.missed = max(before - self._before, 0)
        self._before, self._has_counted = before, True
        self.save(accounted)

    def save(self, accounted: int) -> None:
        """Overwrites the file in place, which needs no room on the disk and no wait for it."""
        if not self._file or self._before is None or (ended := self._before + accounted) == self._saved:
            return
        with suppress(OSError), os.fdopen(os.open(self._file, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(msgspec.json.encode(_Saved(_VERSION, ended)).ljust(_FILE_SIZE))
            self._saved = ended
