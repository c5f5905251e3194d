"""Learns through inotify when to look at the folder again, and which files are still being written."""

import os
import select
import time
from contextlib import suppress
from pathlib import Path

from inotify_simple import Event, INotify, flags

from dataplane.problems import Problems

Place = tuple[int, str]
"""A watched folder, and a name in it."""

SUFFIXES = (".yaml", ".yml", ".json")

_NAME_EVENTS = flags.CREATE | flags.DELETE | flags.MOVED_FROM | flags.MOVED_TO
_FILE_EVENTS = flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB
_UNWATCHED = -1
_STALLED_WRITER_SECONDS = 30


def is_manifest_name(name: str) -> bool:
    """Whether a file is to be read. Editors' temporary files are hidden, or have another suffix."""
    return not name.startswith(".") and name.lower().endswith(SUFFIXES)


class Notifier:
    """Watches folders with inotify. If inotify fails, it reports that, and `wait` only times out.

    It belongs to one thread, but any may call `interrupt`.
    """

    def __init__(self, root: Path, problems: Problems) -> None:
        self._root = root
        self._problems = problems
        self._interruption = os.eventfd(0)
        self._poll = select.poll()
        self._poll.register(self._interruption, select.POLLIN)
        self._inotify: INotify | None = None
        self._folders: set[int] = set()
        self._earlier_folders: set[int] = set()
        self._parent = _UNWATCHED
        self._failure: OSError | None = None
        self._written: set[Place] = set()
        self._open_since: dict[Place, float] = {}

    def begin_scan(self) -> set[Place]:
        """Give the files that were written to since the last scan."""
        self._earlier_folders, self._folders, self._failure = {*self._folders, self._parent}, set(), None
        self._parent = self._add_watch(self._root.parent)  # the root may be a link that gets swapped
        written, self._written = self._written, set()
        return written

    def watch(self, folder: Path) -> int:
        self._folders.add(descriptor := self._add_watch(folder))
        return descriptor

    def end_scan(self) -> None:
        for descriptor in self._earlier_folders - self._folders - {self._parent, _UNWATCHED}:
            if self._inotify:
                with suppress(OSError):  # a deleted folder's watch is gone already
                    self._inotify.rm_watch(descriptor)
        oldest = time.monotonic() - _STALLED_WRITER_SECONDS
        self._open_since = {place: since for place, since in self._open_since.items() if since > oldest}
        if self._failure:
            advice = "check the fs.inotify.max_user_* sysctls"
            self._problems.set(self, f"changes are noticed late: inotify: {self._failure.strerror}; {advice}")
        else:
            self._problems.clear(self)

    def is_being_written(self, place: Place) -> bool:
        return place in self._open_since

    def wait(self, seconds: float) -> bool:
        """Wait for a change that matters, and tell whether one came in time."""
        deadline = time.monotonic() + seconds
        while ready := dict(self._poll.poll(max(0, deadline - time.monotonic()) * 1000)):
            if self._interruption in ready or not self._inotify:
                break
            if sum(map(self._note, self._inotify.read(timeout=0))):
                return True
            if time.monotonic() >= deadline:
                break
        return False

    def interrupt(self) -> None:
        """End this wait and every later one."""
        os.eventfd_write(self._interruption, 1)

    def close(self) -> None:
        os.close(self._interruption)
        if self._inotify:
            self._inotify.close()

    def _add_watch(self, folder: Path) -> int:
        try:
            if not self._inotify:
                self._inotify = INotify()
                self._poll.register(self._inotify, select.POLLIN)
            return int(self._inotify.add_watch(folder, _NAME_EVENTS | _FILE_EVENTS))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            pass  # the scan reports these
        except OSError as error:
            self._failure = error
        return _UNWATCHED

    def _note(self, event: Event) -> bool:
        """Record the event, and tell whether it matters."""
        if event.mask & flags.Q_OVERFLOW:
            self._open_since.clear()
            return True
        if event.wd not in self._folders:
            return bool(event.wd == self._parent and event.name == self._root.name)
        if not is_manifest_name(event.name):
            return bool(event.mask & (_NAME_EVENTS | flags.ISDIR))  # perhaps a folder, or a link to one
        place = event.wd, event.name
        self._written.add(place)
        if event.mask & flags.MODIFY:
            self._open_since[place] = time.monotonic()
            return False
        if not event.mask & flags.ATTRIB:
            self._open_since.pop(place, None)
        return True
