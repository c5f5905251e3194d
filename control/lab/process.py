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
    """A process id, with the start time and the boot that make it unique."""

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
        """Kill the process if it still runs, and return once it has ended."""
        with suppress(ProcessLookupError, FileNotFoundError), self._pinned() as pidfd:
            signal.pidfd_send_signal(pidfd, signal.SIGKILL)
            select.select([pidfd], [], [])

    @contextmanager
    def _pinned(self) -> Iterator[int]:
        """Open a pidfd and then check the identity, so that the id cannot be reused after the check."""
        pidfd = os.pidfd_open(self.pid)
        try:
            if self.of(self.pid) != self:
                raise ProcessLookupError
            yield pidfd
        finally:
            os.close(pidfd)
