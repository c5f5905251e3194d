"""Which answers the kernel holds, and for how long."""

import threading
import time
from collections.abc import Collection
from typing import Any, NamedTuple

import dns.message
import dns.rcode
import dns.rdatatype
from cachetools import TLRUCache

from dataplane.addresses import Address, decode_address
from dataplane.backend_dns import CachedAnswer, DnsReply, KernelCache, StoredAnswer

_SECOND = 10**9
_POD_SHARE = 4  # one pod's questions fill a quarter at most


class _Entry(NamedTuple):
    expires: int
    asker: bytes


class _Entries(TLRUCache[bytes, _Entry]):
    """The agent's index of the cached answers. An entry that leaves it is deleted from the kernel too."""

    def __init__(self, kernel: KernelCache) -> None:
        super().__init__(
            kernel.capacity, ttu=lambda _key, entry, _now: entry.expires, timer=time.monotonic_ns
        )
        self._kernel = kernel
        self.by_asker: dict[bytes, set[bytes]] = {}

    def expire(self, time: Any = None) -> list[tuple[bytes, _Entry]]:
        expired = list(super().expire(time))
        for key, entry in expired:
            self._forget(key, entry)
        return expired

    def popitem(self) -> tuple[bytes, _Entry]:
        key, entry = super().popitem()
        self._forget(key, entry)
        return key, entry

    def drop_all_of(self, asker: bytes) -> None:
        for key in list(self.by_asker.get(asker, ())):
            if entry := self.pop(key, None):  # else it has expired, and `expire` will see to it
                self._forget(key, entry)

    def _forget(self, key: bytes, entry: _Entry) -> None:
        self._kernel.delete(key)
        self.by_asker[entry.asker].remove(key)
        if not self.by_asker[entry.asker]:
            del self.by_asker[entry.asker]


class Cache:
    """Decides which answers the kernel's DNS cache holds. Any thread may call it.

    It starts empty, since an earlier agent may have had other limits. An answer is served only to the pod
    that was given it, unless the cache `is_shared`.
    """

    def __init__(self, kernel: KernelCache, max_ttl: float, is_shared: bool = False) -> None:
        self.kernel, self._max_ttl, self.is_shared = kernel, max_ttl, is_shared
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
            self.kernel.set_servers(servers, self.is_shared)
            self.flush()

    def wanted_query(self, reply: DnsReply) -> bytes:
        """Gives the query that `reply` answers, or no bytes if the reply is not to be cached."""
        with self._lock:
            self._entries.expire()
            held = len(self._entries.by_asker.get(reply.client, ()))
            if not reply.query or held >= self.kernel.capacity // _POD_SHARE or reply.query in self._entries:
                return b""
        query = self.kernel.query_of(reply.query)
        # The programs or the scope of an earlier agent may still be in force.
        return query.message if query.is_shared == self.is_shared else b""

    def learn(self, reply: DnsReply, answer: CachedAnswer, lifetime: int) -> bool:
        """Caches an answer. Returns True if the kernel now serves it."""
        expires = reply.received + int(min(lifetime, self._max_ttl) * _SECOND)
        if expires <= time.monotonic_ns():
            return False
        with self._lock:
            if len(self._entries) >= self.kernel.capacity:
                self._entries.popitem()
            if not self.kernel.put(reply.query, answer, reply.received, expires):
                return False
            self._entries[reply.query] = _Entry(expires, reply.client)
            if reply.query in self._entries:
                self._entries.by_asker.setdefault(reply.client, set()).add(reply.query)
            else:  # it has expired meanwhile
                self.kernel.delete(reply.query)
        return True

    def forget(self, client: bytes) -> None:
        """Drops the answers that were learned from this client's queries."""
        with self._lock:
            self._entries.drop_all_of(client)

    def expire(self) -> None:
        with self._lock:
            self._entries.expire()

    def flush(self) -> int:
        """Empties the cache, and returns how many unexpired entries it had."""
        with self._lock:
            stored = self.kernel.stored()
            for entry in stored:
                self.kernel.delete(entry.key)
            self._entries = _Entries(self.kernel)
        return sum(entry.expires > time.monotonic_ns() for entry in stored)

    def describe(self) -> list[dict[str, Any]]:
        """Lists the cached answers for dpctl, as they are read back from the kernel."""
        now = time.monotonic_ns()
        with self._lock:
            stored = [entry for entry in self.kernel.stored() if entry.expires > now]
            askers = {key: asker for asker, keys in self._entries.by_asker.items() for key in keys}
        records = [self._describe(entry, askers[entry.key], now) for entry in stored if entry.key in askers]
        return sorted(records, key=lambda r: (r["name"], r["type"], r["server"], r["client"] or ""))

    def _describe(self, entry: StoredAnswer, asker: bytes, now: int) -> dict[str, Any]:
        query = self.kernel.query_of(entry.key)
        asked = dns.message.from_wire(query.message)
        question = query.message[12 : 12 + len(asked.question[0].name.to_wire() or b"") + 4]
        reply = dns.message.from_wire(bytes(2) + entry.header + question + entry.records)
        return {
            "name": asked.question[0].name.to_text(omit_final_dot=True),
            "type": dns.rdatatype.to_text(asked.question[0].rdtype),
            "edns": asked.edns >= 0,
            "server": str(query.server),
            "client": None if query.is_shared else str(decode_address(asker)),
            "rcode": dns.rcode.to_text(reply.rcode()),
            "answers": [record.to_text() for rrset in reply.answer for record in rrset],
            "expiresInSeconds": round((entry.expires - now) / _SECOND, 1),
        }
