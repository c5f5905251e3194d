"""Records which files defined objects, so that the next agent can tell that one has been emptied."""

import os
from collections.abc import Set
from contextlib import suppress
from pathlib import Path

import msgspec

from dataplane import files
from dataplane.files import write_atomically

_VERSION = 1


class _Stored(files.Versioned):
    paths: list[bytes]  # a name need not be UTF-8


class KnownFiles:
    """The state file that lists the manifests in force. With None for `file`, nothing is saved."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._saved: Set[str] | None = None

    def load(self) -> set[str]:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            if self._file:
                return set(map(os.fsdecode, files.decode(self._file.read_bytes(), _Stored, _VERSION).paths))
        return set()

    def save(self, paths: Set[str]) -> None:
        if self._file and paths != self._saved:
            with suppress(OSError):  # the next scan tries again, and the agent reports a full folder
                stored = _Stored(_VERSION, sorted(map(os.fsencode, paths)))
                write_atomically(self._file, msgspec.json.encode(stored), 0o600)
                self._saved = set(paths)
