"""The loop that follows a folder: wait, scan, deliver."""

import logging
import os
import threading
import time
from collections.abc import Callable, Set
from contextlib import suppress
from pathlib import Path

import msgspec

from control.model.objects import Object, ObjectKey
from control.sources.manifests.catalog import Catalog
from control.sources.manifests.controller import SliceController
from control.sources.manifests.folder import Folder
from control.sources.manifests.notifier import Notifier
from control.sources.source import Deliver
from dataplane import files
from dataplane.errors import DataplaneError
from dataplane.files import write_atomically
from dataplane.limits import Limits
from dataplane.problems import Problems, one_line

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.02  # an editor renames the old file away just before it writes the new one
_MOST_SCANS = 3


class ManifestSource:
    """`rescan` is the seconds between scans for what inotify cannot see, such as writes over NFS.

    The file `memory` lets the next agent tell that a file has been emptied.
    """

    def __init__(
        self, directory: Path, limits: Limits, rescan: float = 30, memory: Path | None = None
    ) -> None:
        try:
            os.scandir(directory).close()
        except OSError as error:
            raise DataplaneError(one_line(f"--manifests {directory}: {error.strerror}")) from None
        self._root = directory.absolute()
        self._limits, self._rescan = limits, rescan
        self._problems = Problems(log)
        self._catalog = Catalog(self._problems)
        self._memory = FileMemory(memory)
        self._controller = SliceController()
        self._held_back: dict[ObjectKey, Object | None] | None = {}
        self._lock = threading.RLock()
        self._deliver: Deliver | None = None
        self._on_complete: Callable[[], None] = lambda: None
        self._notifier: Notifier | None = None

    def start(self, deliver: Deliver, on_complete: Callable[[], None]) -> None:
        self._deliver, self._on_complete = deliver, on_complete
        self._notifier = Notifier(self._root, self._problems)
        threading.Thread(target=self._run, args=[self._notifier], name="manifests", daemon=True).start()

    def stop(self) -> None:
        """Nothing is delivered after this. It does not wait for a large file to be parsed."""
        with self._lock:
            if self._deliver and self._notifier:
                self._notifier.interrupt()
            self._deliver = None

    def problems(self) -> list[str]:
        return self._problems.lines()

    def _run(self, notifier: Notifier) -> None:
        folder = Folder(self._root, notifier, self._limits)
        self._catalog.formerly_in_force = self._memory.recall()
        while self._deliver:
            is_settled = True
            try:
                is_settled = _scan_until_settled(folder, notifier)
                self._publish(folder)
                self._problems.clear("failure")
            except Exception as error:  # if this thread ended, the node would go stale unnoticed
                log.exception("reading the manifests failed")
                self._problems.set("failure", f"cannot read {self._root}: {error!r}")
            if not is_settled or notifier.wait(self._rescan):
                time.sleep(_SETTLE_SECONDS)
                notifier.wait(0)
        notifier.close()

    def _publish(self, folder: Folder) -> None:
        changes = self._controller.update(self._catalog.update(folder.take_outcomes()))
        is_first = self._held_back is not None
        if self._held_back is not None:
            self._held_back.update(changes)
            # The agent prunes what the first delivery lacks, and these files may have defined some of it.
            if unread := self._catalog.broken | folder.unfinished():
                text = f"nothing is applied until {min(unread)} is mended or removed"
                self._problems.set("held back", f"{text}, lest what it defined before be pruned")
                return
            self._problems.clear("held back")
            changes = {key: item for key, item in self._held_back.items() if item is not None}
            self._held_back = None
            self._catalog.formerly_in_force.clear()
        self._memory.keep(self._catalog.files_in_force)
        if not (is_first or changes):
            return
        with self._lock:
            if self._deliver:
                self._deliver(changes)
                if is_first:
                    self._on_complete()


def _scan_until_settled(folder: Folder, notifier: Notifier) -> bool:
    """A scan that overlaps a rename or a ConfigMap's swap sees parts of two states, so it is repeated.

    Only a few times, or a folder that never rests would never be delivered.
    """
    for _ in range(_MOST_SCANS):
        folder.scan()
        if not notifier.wait(0):
            return True
    return False


_VERSION = 1


class _Stored(files.Versioned):
    paths: list[bytes]  # a name need not be UTF-8


class FileMemory:
    """Without a `file` it remembers nothing."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._kept: Set[str] | None = None

    def recall(self) -> set[str]:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            if self._file:
                return set(map(os.fsdecode, files.decode(self._file.read_bytes(), _Stored, _VERSION).paths))
        return set()

    def keep(self, paths: Set[str]) -> None:
        if self._file and paths != self._kept:
            with suppress(OSError):  # the next scan tries again, and the agent reports a full folder
                stored = _Stored(_VERSION, sorted(map(os.fsencode, paths)))
                write_atomically(self._file, msgspec.json.encode(stored), 0o600)
                self._kept = set(paths)
