"""How many records the kernel has lost since it was last asked."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from dataplane import files

BOOKMARK_VERSION = 1


class _Bookmark(files.Versioned):
    told: dict[str, int]


class KernelLosses:
    """The kernel counts on while no agent runs, so a `bookmark` file tells the next one what is news."""

    def __init__(self, totals: Mapping[str, int], bookmark: Path | None = None) -> None:
        self._bookmark = bookmark
        self._told = dict(totals)
        if bookmark:
            with suppress(OSError, msgspec.DecodeError):
                told = files.decode(bookmark.read_bytes(), _Bookmark, BOOKMARK_VERSION).told
                self._told = {cause: count for cause, count in told.items() if count <= totals.get(cause, 0)}
            self._save()

    def news(self, totals: Mapping[str, int]) -> dict[str, int]:
        before, self._told = self._told, dict(totals)
        if before != self._told:
            self._save()
        # A total that fell is of counters that began anew.
        return {
            cause: total - told if total > told else total
            for cause, total in totals.items()
            if total and total != (told := before.get(cause, 0))
        }

    def _save(self) -> None:
        if self._bookmark:
            with suppress(OSError):  # at worst, the next agent tells of these losses again
                self._bookmark.write_bytes(msgspec.json.encode(_Bookmark(BOOKMARK_VERSION, self._told)))
