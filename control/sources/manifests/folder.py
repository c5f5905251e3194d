"""Finds the manifests below a folder, and reads those that have changed."""

import hashlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from control.sources.documents import BrokenFileError
from control.sources.manifests.file_index import ReadResult
from control.sources.manifests.notifier import Notifier, Place, is_manifest_name
from control.sources.manifests.parsing import parse
from dataplane.limits import Limits


class _FileState(NamedTuple):
    """A file as it was last read. Both fields are None if it could not be, so that it is tried again."""

    status: tuple[int, ...] | None = None
    digest: bytes | None = None


class Folder:
    """Scans a folder and its subfolders, and parses each file whose content has changed."""

    def __init__(self, root: Path, notifier: Notifier, limits: Limits) -> None:
        self._root, self._limits = root, limits
        self._notifier = notifier
        self._states: dict[str, _FileState] = {}
        self._results: dict[str, ReadResult] = {}
        self._places: dict[str, Place] = {}

    def scan(self) -> None:
        written = self._notifier.begin_scan()
        unreadable: dict[str, str] = {}
        self._places = dict(self._walk(self._root, set(), unreadable))
        self._notifier.end_scan()
        for path, place in self._places.items():
            if not self._notifier.is_being_written(place):
                self._read(path, is_written=place in written)
        for path, cause in unreadable.items():
            self._fail(path, cause)
        out_of_sight = tuple(f"{path}/" for path in unreadable)
        for path in self._states.keys() - self._places.keys() - unreadable.keys():
            if not path.startswith(out_of_sight):
                del self._states[path]
                self._results[path] = None

    def take_results(self) -> dict[str, ReadResult]:
        """Return what the scans have found since the last call, except files that were read half-written."""
        results, self._results = self._results, {}
        for path in self.unfinished() & results.keys():
            del results[path]
            self._states[path] = _FileState()
        return results

    def unfinished(self) -> set[str]:
        return {path for path, place in self._places.items() if self._notifier.is_being_written(place)}

    def _walk(
        self, folder: Path, visited: set[tuple[int, int]], unreadable: dict[str, str]
    ) -> Iterator[tuple[str, Place]]:
        try:
            status = folder.stat()
            if (status.st_dev, status.st_ino) in visited:
                return
            visited.add((status.st_dev, status.st_ino))
            watched = self._notifier.watch(folder)  # before listing, so that nothing falls in between
            entries = _entries_of(folder)
        except OSError as error:
            unreadable[str(folder)] = f"cannot read the folder: {error.strerror}"
            return
        for entry in entries:
            # Unlike the entry's own method, this one does not raise for a link that loops.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                yield from self._walk(Path(entry), visited, unreadable)
            elif is_manifest_name(entry.name) and entry.is_symlink():
                target = Path(os.path.realpath(entry))
                yield entry.path, (self._notifier.watch(target.parent), target.name)
            elif is_manifest_name(entry.name):
                yield entry.path, (watched, entry.name)

    def _read(self, path: str, is_written: bool) -> None:
        """Parse a file if it has changed.

        Timestamps are coarse, so a write that inotify saw counts even if the file's status is the same.
        """
        known = self._states.get(path, _FileState())
        try:
            found = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time of a scan)
            status = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
            if status == known.status and not is_written:
                return
            if not stat.S_ISREG(found.st_mode):
                raise BrokenFileError("not a regular file")
            if found.st_size > (most := self._limits.manifest_bytes):
                flag = self._limits.flag("manifest_bytes")
                raise BrokenFileError(f"larger than {most / 2**20:g} MiB; split it, or raise {flag}")
            data = Path(path).read_bytes()
        except OSError as error:
            self._fail(path, f"cannot read it: {error.strerror}")
        except BrokenFileError as error:
            self._fail(path, str(error))
        else:
            self._states[path] = reading = _FileState(status, hashlib.sha256(data).digest())
            if reading.digest != known.digest:  # a ConfigMap replaces all of its files when one changes
                self._results[path] = _result_of(path, data, self._limits)

    def _fail(self, path: str, cause: str) -> None:
        self._states[path] = _FileState()
        self._results[path] = cause


def _entries_of(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder without its hidden entries.

    A mounted ConfigMap is read through `..data`, which the kubelet swaps in one step.
    """
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    if volume := [entry for entry in entries if entry.name == "..data"]:
        return volume + [entry for entry in entries if entry.name[0] != "." and not entry.is_symlink()]
    return [entry for entry in entries if entry.name[0] != "."]


def _result_of(path: str, data: bytes, limits: Limits) -> ReadResult:
    try:
        return parse(path, data, limits)
    except BrokenFileError as error:
        return str(error)
