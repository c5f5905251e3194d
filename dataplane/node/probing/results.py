"""What the checks found, and when that is a problem."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from dataplane.addresses import Network

FAULT_SECONDS = 20.0  # how long a fault must last before it is reported
# A path that has never worked gets longer, since a Node is registered some time before its agent runs.
NEW_PEER_SECONDS = 45.0


class PathStatus(Enum):
    """What the last check of a path found."""

    OK = "ok"
    UNKNOWN = "unknown"
    UNREACHABLE = "unreachable"
    PODS_BLOCKED = "pods-blocked"
    TUNNEL_BLOCKED = "tunnel-blocked"
    SMALL_MTU = "small-mtu"

    @property
    def is_fault(self) -> bool:
        return self not in (PathStatus.OK, PathStatus.UNKNOWN)


class _Record(NamedTuple):
    """The history of one path. `faulty_since` is the start of an unbroken run of faults of any kind."""

    status: PathStatus
    faulty_since: float | None
    has_worked: bool


_NOTHING_KNOWN = _Record(PathStatus.UNKNOWN, None, False)


class ProbeResults:
    """The status of each path, by peer and pod CIDR. The prober's thread writes, and any may read."""

    def __init__(self, report: Callable[[Mapping[PathStatus, set[str]]], None]) -> None:
        self._report, self._lock = report, threading.Lock()
        self._records: dict[str, dict[Network, _Record]] = {}
        self._lasting: dict[str, set[PathStatus]] = {}
        self._is_reported = True

    def latest(self, name: str, cidr: Network) -> PathStatus:
        return self._records.get(name, {}).get(cidr, _NOTHING_KNOWN).status

    def proven(self, name: str) -> list[Network]:
        """The peer's pod CIDRs that have been reached at least once."""
        return [cidr for cidr, record in self._records.get(name, {}).items() if record.has_worked]

    def lasting(self) -> Mapping[PathStatus, set[str]]:
        """For each kind of fault, the peers that have had it long enough to be reported."""
        names: defaultdict[PathStatus, set[str]] = defaultdict(set)
        with self._lock:
            for name, faults in self._lasting.items():
                for fault in faults:
                    names[fault].add(name)
        return names

    def record(self, name: str, statuses: Iterable[tuple[Network, PathStatus]], now: float) -> None:
        before, records, lasting = self._records.get(name, {}), {}, set()
        for cidr, status in statuses:
            _, since, has_worked = before.get(cidr, _NOTHING_KNOWN)
            has_worked |= status in (PathStatus.OK, PathStatus.SMALL_MTU)
            since = (now if since is None else since) if status.is_fault else None
            records[cidr] = _Record(status, since, has_worked)
            if since is not None and now - since >= (FAULT_SECONDS if has_worked else NEW_PEER_SECONDS):
                lasting.add(status)
        self._records[name] = records
        self._set_lasting(name, lasting)

    def forget(self, name: str) -> None:
        self._records.pop(name, None)
        self._set_lasting(name, set())

    def report(self) -> None:
        """Pass `lasting` on, if it has changed."""
        if not self._is_reported:
            self._is_reported = True
            self._report(self.lasting())

    def _set_lasting(self, name: str, faults: set[PathStatus]) -> None:
        if faults != self._lasting.get(name, set()):
            self._is_reported = False
            with self._lock:
                if faults:
                    self._lasting[name] = faults
                else:
                    del self._lasting[name]
