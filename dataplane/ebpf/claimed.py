"""A map that only the agent writes, whose entries belong to owners such as peers or pods."""

from collections.abc import Iterable
from typing import Any

from dataplane.claims import Claims
from dataplane.ebpf.maps import Map, MapFullError

THIS_NODE = ""  # as an owner it sorts first, so it wins; and in a full map, others make room for it


class ClaimedMap:
    """Entries that do not fit wait in `unplaced`. Each method says whether the kernel changed."""

    def __init__(self, kernel_map: Map) -> None:
        self.map = kernel_map
        self._claims: Claims[bytes, bytes] = Claims()
        self._adopted = dict(kernel_map.raw_items())
        self.unplaced: set[bytes] = set()

    def set(self, owner: str, entries: Iterable[tuple[Any, Any]]) -> bool:
        """Replace all of an owner's entries. New ones are written before old ones go."""
        spec = self.map.spec
        changes = self._claims.set(
            owner, {spec.key.encode(key): spec.value.encode(value) for key, value in entries}
        )
        return self._write(sorted(changes, key=lambda key: changes[key] is None))

    def wanted(self) -> dict[bytes, bytes]:
        return self._claims.winners()

    def has_claims_of(self, owner: str) -> bool:
        return bool(self._claims.keys_of(owner))

    def holds_all_of(self, owner: str) -> bool:
        return self.unplaced.isdisjoint(self._claims.keys_of(owner))

    def prune(self) -> bool:
        """Delete what an earlier agent left and nobody has claimed again."""
        return self._write(list(self._adopted)) | self.retry()

    def retry(self) -> bool:
        return self._write(list(self.unplaced))

    def _write(self, keys: Iterable[bytes]) -> bool:
        changed = False
        for key in keys:
            self.unplaced.discard(key)
            value, adopted = self._claims.get(key), self._adopted.pop(key, None)
            try:
                if value is None or value != adopted:
                    self.map.write_raw(key, value)
                    changed = True
            except MapFullError:
                if key in self._claims.keys_of(THIS_NODE) and self._make_room():
                    changed |= self._write([key])
                else:
                    self.unplaced.add(key)
        return changed

    def _make_room(self) -> bool:
        own = self._claims.keys_of(THIS_NODE)
        evicted = next((key for key, _ in self.map.raw_items() if key not in own), None)
        if evicted is None:
            return False
        self.map.write_raw(evicted, None)
        self._adopted.pop(evicted, None)
        self.unplaced.add(evicted)
        return True
