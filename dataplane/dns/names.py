"""The names by which pods have reached addresses. Addresses are in the form of a flow record's."""

import threading

from cachetools import LRUCache

from dataplane.dns.messages import Resolution, name_id
from dataplane.dns.ports import KernelCache
from dataplane.ebpf.layout import encode_address

_ADDRESSES = 16384
_NAMES_PER_ADDRESS = 8
_LOOKUPS = 32768


class Names:
    """For any thread. A pod is only ever credited with names that it has looked up itself."""

    def __init__(self, kernel: KernelCache | None) -> None:
        self._kernel = kernel
        self._lock = threading.Lock()
        self._by_address: LRUCache[bytes, tuple[str, ...]] = LRUCache(_ADDRESSES)
        self._lookups: LRUCache[tuple[bytes, str], int] = LRUCache(_LOOKUPS)

    def note(self, client: bytes, resolution: Resolution, when: int) -> None:
        with self._lock:
            self._lookups[client, resolution.name] = when
            for address in map(encode_address, resolution.addresses):
                others = [name for name in self._by_address.get(address, ()) if name != resolution.name]
                self._by_address[address] = (resolution.name, *others[: _NAMES_PER_ADDRESS - 1])

    def name_for(self, client: bytes, address: bytes, when: int) -> str | None:
        """Of several names for the address, the one that was looked up last before `when`."""
        if address not in self._by_address:
            return None
        with self._lock:
            names = self._by_address.get(address, ())
            lookups = [(self._lookups.get((client, name)), name) for name in names]
        if self._kernel:
            lookups += [(self._kernel.last_hit(client, name_id(name)), name) for name in names]
        # Only the latest lookup of each name is known, and that may have come after the connection.
        ranked = [(moment > when, abs(when - moment), name) for moment, name in lookups if moment]
        return min(ranked)[2] if ranked else None
