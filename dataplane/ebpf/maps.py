"""Reading and writing pinned maps."""

import errno
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dataplane.claims import Claims
from dataplane.ebpf import syscall
from dataplane.ebpf.map_sizes import FLAGS, SPARE_FACTORS
from dataplane.errors import DataplaneError
from dataplane.layout import MAPS

_BATCH = 4096


def _possible_cpus() -> int:
    ranges = (part.split("-") for part in Path("/sys/devices/system/cpu/possible").read_text().split(","))
    return sum(int(ends[-1]) - int(ends[0]) + 1 for ends in ranges)


class Map:
    """One pinned map.

    Keys and values are as `layout` decodes them, or bytes in the raw and batch methods. A per-CPU counter
    reads as its sum. `limit` is what the agent may fill: `capacity` without any spare room.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.spec = MAPS[name]
        self._descriptor = syscall.open_pin(folder / self.spec.pin)
        info = syscall.map_info(self._descriptor)
        self.id, self.capacity = info.id, info.capacity
        self.limit = self.capacity // SPARE_FACTORS.get(self.spec.capacity, 1)
        if (info.key_size, info.value_size) != (self.spec.key.size, self.spec.value.size):
            self.close()
            raise DataplaneError(f"{folder / self.spec.pin} holds a map of another layout")
        self._copies = _possible_cpus() if self.spec.type == "percpu_array" else 1

    def close(self) -> None:
        os.close(self._descriptor)

    def get(self, key: Any) -> Any:
        value = syscall.lookup(
            self._descriptor, self.spec.key.encode(key), self.spec.value.size * self._copies
        )
        return None if value is None else self._decode(value)

    def get_raw(self, key: bytes) -> bytes | None:
        return syscall.lookup(self._descriptor, key, self.spec.value.size * self._copies)

    def holds_raw(self, key: bytes) -> bool:
        return self.get_raw(key) is not None

    def items(self) -> Iterator[tuple[Any, Any]]:
        return ((self.spec.key.decode(key), self._decode(value)) for key, value in self.raw_items())

    def raw_items(self) -> Iterator[tuple[bytes, bytes]]:
        key_size, value_size = self.spec.key.size, self.spec.value.size * self._copies
        position, batch = None, min(self.capacity, _BATCH)
        while True:
            keys, values, position = syscall.lookup_batch(
                self._descriptor, position, key_size, value_size, batch
            )
            for index in range(len(keys) // key_size):
                yield (
                    keys[index * key_size : (index + 1) * key_size],
                    values[index * value_size : (index + 1) * value_size],
                )
            if position is None:
                return

    def put(self, key: Any, value: Any) -> None:
        self.write_raw(self.spec.key.encode(key), self.spec.value.encode(value))

    def delete(self, key: Any) -> None:
        self.write_raw(self.spec.key.encode(key), None)

    def write_raw(self, key: bytes, value: bytes | None) -> None:
        """Writes an entry, or deletes it if `value` is None."""
        if value is None:
            syscall.delete(self._descriptor, key)
            return
        with self._noticing_fullness():
            syscall.update(self._descriptor, key, value)

    def write_all(self, entries: Mapping[bytes, bytes]) -> None:
        if entries:
            keys, values = b"".join(entries), b"".join(entries.values())
            with self._noticing_fullness():
                syscall.update_batch(self._descriptor, keys, values, len(entries))

    def delete_all(self, keys: Collection[bytes]) -> None:
        """Deletes these keys in one call, which fails if any is missing."""
        if keys:
            syscall.delete_batch(self._descriptor, b"".join(keys), len(keys))

    def read_run(self, count: int) -> bytes:
        """Reads the first `count` entries of an array."""
        spec = self.spec
        return syscall.lookup_batch(self._descriptor, None, spec.key.size, spec.value.size, count)[1]

    def write_run(self, first: int, values: bytes) -> None:
        """Fill consecutive entries of an array in one call."""
        count = len(values) // self.spec.value.size
        keys = b"".join(map(self.spec.key.encode, range(first, first + count)))
        syscall.update_batch(self._descriptor, keys, values, count)

    @contextmanager
    def _noticing_fullness(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in (errno.E2BIG, errno.ENOSPC):
                raise
            raise MapFullError(self) from None

    def _decode(self, value: bytes) -> Any:
        size, decode = self.spec.value.size, self.spec.value.decode
        if self.spec.type == "percpu_array":
            return sum(decode(value[start : start + size]) for start in range(0, len(value), size))
        return decode(value)


class MapFullError(DataplaneError):
    """A map had no room for an entry."""

    def __init__(self, full: Map) -> None:
        self.map = full
        super().__init__(fullness_of(full))


def fullness_of(full: Map, consequence: str = "") -> str:
    """Words the problem of a full map, with the flag that makes it larger."""
    so = f", so {consequence}" if consequence else ""
    return (
        f"the BPF map {full.spec.name} is full at {full.limit} entries{so}; raise {FLAGS[full.spec.capacity]}"
    )


# The owner of this node's own entries. It sorts first, so its claims win, and in a full map others make room.
THIS_NODE = ""


class ClaimedMap:
    """A map whose entries several owners ask for, such as this node and its peers.

    Entries that do not fit wait in `unplaced`. Each method that writes says whether the kernel changed.
    """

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
                if THIS_NODE in self._claims.owners(key) and self._make_room():
                    changed |= self._write([key])
                else:
                    self.unplaced.add(key)
        return changed

    def _make_room(self) -> bool:
        """Evicts one entry that is not this node's, if there is one."""
        own = set(self._claims.keys_of(THIS_NODE))
        evicted = next((key for key, _ in self.map.raw_items() if key not in own), None)
        if evicted is None:
            return False
        self.map.write_raw(evicted, None)
        self._adopted.pop(evicted, None)
        self.unplaced.add(evicted)
        return True
