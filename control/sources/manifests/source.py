"""Follows a folder of manifests: waits for a change, scans, and delivers."""

import logging
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from control.model.objects import Object, ObjectKey
from control.sources.manifests.controller import SliceController
from control.sources.manifests.file_index import FileIndex
from control.sources.manifests.folder import Folder
from control.sources.manifests.known_files import KnownFiles
from control.sources.manifests.notifier import Notifier
from control.sources.source import Deliver
from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from dataplane.problems import Problems, one_line

log = logging.getLogger(__name__)

_SETTLE_SECONDS = 0.02  # an editor renames the old file away just before it writes the new one
_MOST_SCANS = 3


class ManifestSource:
    """The source that follows a folder.

    It also scans every `rescan` seconds, for what inotify cannot see, such as writes over NFS. `state_file`
    lets the next agent tell that a file has been emptied.
    """

    def __init__(
        self, directory: Path, limits: Limits, rescan: float = 30, state_file: Path | None = None
    ) -> None:
        try:
            os.scandir(directory).close()
        except OSError as error:
            raise DataplaneError(one_line(f"--manifests {directory}: {error.strerror}")) from None
        self._root = directory.absolute()
        self._limits, self._rescan = limits, rescan
        self._problems = Problems(log)
        self._file_index = FileIndex(self._problems)
        self._known_files = KnownFiles(state_file)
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
        """Stop all delivery. This does not wait for a large file to be parsed."""
        with self._lock:
            if self._deliver and self._notifier:
                self._notifier.interrupt()
            self._deliver = None

    def serves(self, kind: type[Object]) -> bool:
        return True

    def problems(self) -> list[str]:
        return self._problems.lines()

    def _run(self, notifier: Notifier) -> None:
        folder = Folder(self._root, notifier, self._limits)
        self._file_index.formerly_in_force = self._known_files.load()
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
        changes = self._controller.update(self._file_index.update(folder.take_results()))
        is_first = self._held_back is not None
        if self._held_back is not None:
            self._held_back.update(changes)
            # The agent prunes what the first delivery lacks, and these files may have defined some of it.
            if unread := self._file_index.broken | folder.unfinished():
                text = f"nothing is applied until {min(unread)} is mended or removed"
                self._problems.set("held back", f"{text}, lest what it defined before be pruned")
                return
            self._problems.clear("held back")
            changes = {key: item for key, item in self._held_back.items() if item is not None}
            self._held_back = None
            self._file_index.formerly_in_force.clear()
        self._known_files.save(self._file_index.files_in_force)
        if not (is_first or changes):
            return
        with self._lock:
            if self._deliver:
                self._deliver(changes)
                if is_first:
                    self._on_complete()


def _scan_until_settled(folder: Folder, notifier: Notifier) -> bool:
    """Scan until nothing changes during a scan, and tell whether that happened.

    A scan that overlaps a rename or a ConfigMap's swap sees parts of two states. It is repeated only a few
    times, or a folder that never rests would never be delivered.
    """
    for _ in range(_MOST_SCANS):
        folder.scan()
        if not notifier.wait(0):
            return True
    return False
