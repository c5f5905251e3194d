"""How many records the kernel has lost since it was last asked."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from dataplane import files

_FILE_VERSION = 1


class _SavedTotals(files.Versioned):
    told: dict[str, int]


class KernelLosses:
    """The kernel counts on while no agent runs, so a `state_file` file tells the next one what is news."""

    def __init__(self, totals: Mapping[str, int], state_file: Path | None = None) -> None:
        self._state_file = state_file
        self._reported = dict(totals)
        if state_file:
            with suppress(OSError, msgspec.DecodeError):
                told = files.decode(state_file.read_bytes(), _SavedTotals, _FILE_VERSION).told
                self._reported = {
                    cause: count for cause, count in told.items() if count <= totals.get(cause, 0)
                }
            self._save()

    def take_new(self, totals: Mapping[str, int]) -> dict[str, int]:
        before, self._reported = self._reported, dict(totals)
        if before != self._reported:
            self._save()
        # A total that fell is of counters that began anew.
        return {
            cause: total - told if total > told else total
            for cause, total in totals.items()
            if total and total != (told := before.get(cause, 0))
        }

    def _save(self) -> None:
        if self._state_file:
            with suppress(OSError):  # at worst, the next agent tells of these losses again
                self._state_file.write_bytes(msgspec.json.encode(_SavedTotals(_FILE_VERSION, self._reported)))
