"""Which answers the kernel holds, and for how long."""

import threading
import time
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

import dns.message
import dns.rcode
import dns.rdatatype
from cachetools import TLRUCache

from dataplane.addresses import Address
from dataplane.dns import messages
from dataplane.dns.interface import KernelCache, Reply, Stored

_SECOND = 10**9
_POD_SHARE = 4  # one pod's questions fill a quarter at most


class _Entry(NamedTuple):
    expires: int
    asker: bytes


class _Entries(TLRUCache[bytes, _Entry]):
    """Whatever leaves it leaves the kernel too."""

    def __init__(self, kernel: KernelCache) -> None:
        super().__init__(
            kernel.capacity, ttu=lambda _key, entry, _now: entry.expires, timer=time.monotonic_ns
        )
        self._kernel = kernel
        self.by_asker: Counter[bytes] = Counter()

    def expire(self, time: Any = None) -> list[tuple[bytes, _Entry]]:
        expired = list(super().expire(time))
        for key, entry in expired:
            self._forget(key, entry)
        return expired

    def popitem(self) -> tuple[bytes, _Entry]:
        key, entry = super().popitem()
        self._forget(key, entry)
        return key, entry

    def _forget(self, key: bytes, entry: _Entry) -> None:
        self._kernel.delete(key)
        self.by_asker -= Counter([entry.asker])


class Cache:
    """For any thread. It starts empty, since an earlier agent's limits may have been others."""

    def __init__(self, kernel: KernelCache, max_ttl: float) -> None:
        self.kernel, self._max_ttl = kernel, max_ttl
        self._lock = threading.Lock()
        self._entries = _Entries(kernel)
        self._servers: frozenset[Address] | None = None
        self.flush()

    def size(self) -> int:
        with self._lock:
            return len(self._entries)

    def set_servers(self, servers: Collection[Address]) -> None:
        if frozenset(servers) != self._servers:
            self._servers = frozenset(servers)
            self.kernel.set_servers(servers)
            self.flush()

    def wants(self, reply: Reply) -> bool:
        with self._lock:
            self._entries.expire()
            within_share = self._entries.by_asker[reply.client] < self.kernel.capacity // _POD_SHARE
            return bool(reply.query) and within_share and reply.query not in self._entries

    def learn(self, reply: Reply, message: dns.message.QueryMessage) -> bool:
        """True if the kernel now serves it."""
        query = messages.parse(self.kernel.query_of(reply.query).message)
        seconds = min(messages.lifetime_of(query, message), self._max_ttl) if query else 0
        expires = reply.received + int(seconds * _SECOND)
        if not (query and expires > time.monotonic_ns() and (answer := messages.answer_of(query, message))):
            return False
        with self._lock:
            if len(self._entries) >= self.kernel.capacity:
                self._entries.popitem()
            if not self.kernel.put(reply.query, answer, reply.received, expires):
                return False
            self._entries[reply.query] = _Entry(expires, reply.client)
            if reply.query in self._entries:
                self._entries.by_asker[reply.client] += 1
            else:  # it has expired meanwhile
                self.kernel.delete(reply.query)
        return True

    def expire(self) -> None:
        with self._lock:
            self._entries.expire()

    def flush(self) -> int:
        """Returns how many entries there were."""
        with self._lock:
            stored = self.kernel.stored()
            for entry in stored:
                self.kernel.delete(entry.key)
            self._entries = _Entries(self.kernel)
        return sum(entry.expires > time.monotonic_ns() for entry in stored)

    def describe(self) -> list[dict[str, Any]]:
        """Read back from the kernel."""
        now = time.monotonic_ns()
        records = [self._describe(entry, now) for entry in self.kernel.stored() if entry.expires > now]
        return sorted(records, key=lambda record: (record["name"], record["type"], record["server"]))

    def _describe(self, entry: Stored, now: int) -> dict[str, Any]:
        query = self.kernel.query_of(entry.key)
        asked = dns.message.from_wire(query.message)
        question = query.message[12 : 12 + len(asked.question[0].name.to_wire() or b"") + 4]
        reply = dns.message.from_wire(bytes(2) + entry.header + question + entry.records)
        return {
            "name": asked.question[0].name.to_text(omit_final_dot=True),
            "type": dns.rdatatype.to_text(asked.question[0].rdtype),
            "edns": asked.edns >= 0,
            "server": str(query.server),
            "rcode": dns.rcode.to_text(reply.rcode()),
            "answers": [record.to_text() for rrset in reply.answer for record in rrset],
            "expiresInSeconds": round((entry.expires - now) / _SECOND, 1),
        }
