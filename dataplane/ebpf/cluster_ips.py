"""The map `cluster_ips`."""

from collections.abc import Mapping

from dataplane.addresses import Address
from dataplane.ebpf.maps import Map, MapFullError


class ClusterIpMap:
    """It is as large as `frontends`, which therefore fills first and reports that."""

    def __init__(self, kernel_map: Map) -> None:
        self._map = kernel_map
        self._adopted = {key for key, _ in kernel_map.raw_items()}
        self._unplaced: dict[Address, bool] = {}

    def update(self, changes: Mapping[Address, bool]) -> bool:
        """Also tries again what did not fit. True if the kernel changed."""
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
