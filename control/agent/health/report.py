"""The answers to load balancers' health checks, and the file from which the node's other agents read them."""

import logging
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from control.agent.health.progress import STALL_SECONDS
from control.agent.http.listeners import BindAddress
from control.defaults import HEALTH_FILE
from dataplane import files
from dataplane.files import write_atomically

log = logging.getLogger(__name__)

_VERSION = 1


class CheckedPort(msgspec.Struct, frozen=True, rename="camel"):
    """A port that load balancers check. `service` is namespace/name, or None for the node's own health."""

    address: BindAddress
    service: str | None = None
    local_endpoints: int = 0


class HealthReport(files.Versioned, rename="camel", kw_only=True):
    """All that decides the answers. `is_leaving` says that the Node is being deleted, or is about to be."""

    version: int = _VERSION
    checks: tuple[CheckedPort, ...] = ()
    is_leaving: bool = False
    is_stalled: bool = False


class ReportFile:
    """The saved report. Its writer keeps touching it, so its age shows how long no agent has run."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / HEALTH_FILE
        self._written: HealthReport | None = None

    def read(self) -> tuple[HealthReport, float] | None:
        """The report and the time at which it was last touched, or None if there is no usable one."""
        try:
            with self._path.open("rb") as file:
                touched = os.fstat(file.fileno()).st_mtime
                report = files.decode(file.read(), HealthReport, _VERSION)
        except (OSError, ValueError, msgspec.DecodeError):
            return None
        age = time.time() - touched
        if age > time.clock_gettime(time.CLOCK_BOOTTIME):  # the datapath that it describes is gone
            return None
        report.is_stalled |= age >= STALL_SECONDS
        return report, touched

    def keep(self, report: HealthReport) -> None:
        """Save the report, or only touch the file if it is unchanged."""
        try:
            if report == self._written and self._path.exists():
                os.utime(self._path)
            else:
                self._write(msgspec.json.encode(report))
            self._written = report
        except OSError as error:
            log.debug("cannot write %s: %s", self._path, error.strerror)
            self._written = None
            with suppress(OSError):  # no answer is better than an outdated one
                self._path.unlink()

    def _write(self, content: bytes) -> None:
        try:
            write_atomically(self._path, content, 0o600)
        except OSError:  # on a full file system, the file's own blocks still serve
            with self._path.open("r+b") as file:
                file.write(content.ljust(os.fstat(file.fileno()).st_size))
