"""Counts the flow records that the kernel has lost since the last report."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from dataplane import files

_FILE_VERSION = 1


class _SavedTotals(files.Versioned):
    reported: dict[str, int] = msgspec.field(name="told")


class KernelLosses:
    """Turns the kernel's running totals of lost records into increments.

    The kernel goes on counting while no agent runs, so `state_file` tells the next agent what was reported.
    """

    def __init__(self, totals: Mapping[str, int], state_file: Path | None = None) -> None:
        self._state_file = state_file
        self._reported = dict(totals)
        if state_file:
            with suppress(OSError, msgspec.DecodeError):
                saved = files.decode(state_file.read_bytes(), _SavedTotals, _FILE_VERSION).reported
                self._reported = {
                    cause: count for cause, count in saved.items() if count <= totals.get(cause, 0)
                }
            self._save()

    def take_new(self, totals: Mapping[str, int]) -> dict[str, int]:
        """Return the losses since the last call, by cause."""
        before, self._reported = self._reported, dict(totals)
        if before != self._reported:
            self._save()
        # A total that has fallen means that the kernel's counters started again from zero.
        return {
            cause: total - last if total > last else total
            for cause, total in totals.items()
            if total and total != (last := before.get(cause, 0))
        }

    def _save(self) -> None:
        if self._state_file:
            with suppress(OSError):  # at worst, the next agent reports these losses again
                self._state_file.write_bytes(msgspec.json.encode(_SavedTotals(_FILE_VERSION, self._reported)))
