"""Naming a process so that a later one with the same id is never taken for it."""

import os
import select
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

_START_TIME_FIELD = 19  # of /proc/PID/stat, counted from the one after the command's name


class ProcessIdentity(NamedTuple):
    pid: int
    start_time: int
    boot_id: str

    @classmethod
    def of(cls, pid: int) -> "ProcessIdentity":
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return cls(pid, int(fields[_START_TIME_FIELD]), boot_id)

    def is_running(self) -> bool:
        with suppress(ProcessLookupError, FileNotFoundError), self._pinned() as pidfd:
            has_ended, _, _ = select.select([pidfd], [], [], 0)
            return not has_ended
        return False

    def kill(self) -> None:
        """Return once it has ended, which it may have long ago."""
        with suppress(ProcessLookupError, FileNotFoundError), self._pinned() as pidfd:
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            select.select([pidfd], [], [])

    @contextmanager
    def _pinned(self) -> Iterator[int]:
        """A descriptor, taken before the comparison, so that the id cannot change hands after it."""
        pidfd = os.pidfd_open(self.pid)
        try:
            if self.of(self.pid) != self:
                raise ProcessLookupError
            yield pidfd
        finally:
            os.close(pidfd)
