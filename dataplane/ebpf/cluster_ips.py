"""The map `cluster_ips`, by which the programs refuse a port that a ClusterIP does not have."""

from collections.abc import Mapping

from dataplane.addresses import Address
from dataplane.ebpf.maps import Map, MapFullError


class ClusterIpMap:
    """Keeps the map equal to the set of ClusterIPs.

    It is no `ClaimedMap`, which would keep a copy of every entry: an address has only one owner. It never
    reports being full, since `frontends` is no larger and fills first.
    """

    def __init__(self, kernel_map: Map) -> None:
        self._map = kernel_map
        self._adopted = {key for key, _ in kernel_map.raw_items()}
        self._unplaced: dict[Address, bool] = {}

    def update(self, changes: Mapping[Address, bool]) -> bool:
        """Adds and deletes addresses, and retries those that did not fit. Returns True if the map changed."""
        pending, self._unplaced, changed = {**self._unplaced, **changes}, {}, False
        for address, exists in sorted(pending.items(), key=lambda change: change[1]):
            key = self._map.spec.key.encode(address)
            try:
                if not exists or key not in self._adopted:
                    self._map.write_raw(key, b"\1" if exists else None)
                    changed = True
            except MapFullError:
                self._unplaced[address] = True
            self._adopted.discard(key)
        return changed

    def prune(self) -> None:
        """Delete what an earlier agent left and this one has not been given."""
        stale, self._adopted = self._adopted, set()
        for key in stale:
            self._map.write_raw(key, None)
