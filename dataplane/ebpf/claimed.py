"""A map that only the agent writes, whose entries belong to owners such as peers or pods."""

from collections.abc import Iterable, Mapping
from typing import Any

from dataplane.claims import Claims
from dataplane.ebpf.maps import Map, MapFullError


class ClaimedMap:
    """Entries that do not fit wait in `unplaced`. Each method says whether the kernel changed."""

    def __init__(self, kernel_map: Map) -> None:
        self._map = kernel_map
        self._claims: Claims[Any, Any] = Claims()
        self._adopted = dict(kernel_map.items())
        self.unplaced: set[Any] = set()

    def set(self, owner: str, entries: Mapping[Any, Any]) -> bool:
        """Replace all of an owner's entries."""
        return self._write(self._claims.set(owner, entries))

    def prune(self) -> bool:
        """Delete what an earlier agent left and nobody has claimed again."""
        return self._write(list(self._adopted)) | self.retry()

    def retry(self) -> bool:
        return self._write(list(self.unplaced))

    def _write(self, keys: Iterable[Any]) -> bool:
        changed = False
        for key in keys:
            self.unplaced.discard(key)
            value = self._claims.get(key)
            try:
                if value is None:
                    self._adopted.pop(key, None)
                    self._map.delete(key)
                elif self._adopted.pop(key, None) == value:
                    continue
                else:
                    self._map.put(key, value)
                changed = True
            except MapFullError:
                self.unplaced.add(key)
        return changed
