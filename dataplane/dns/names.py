"""The names by which pods have reached addresses. Addresses are in the form of a flow record's."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import product

from cachetools import LRUCache

from dataplane.addresses import IPV4_MAPPED_PREFIX, Address, encode_address
from dataplane.backend_dns import KernelCache, LookupTimes
from dataplane.dns.messages import Resolution, name_id
from dataplane.domain_names import LONGEST_TTL
from dataplane.limits import Limits

_MEMO_NANOSECONDS = 10**8

_Lookups = LRUCache[bytes, dict[str, LookupTimes]]


class ResolvedNames:
    """Remembers which names each pod has resolved to which addresses. Any thread may call it.

    A pod is only ever credited with names that it has looked up itself. What it saw in replies is kept apart
    from other pods', so that none can displace it. Cache hits do not pass the agent: for those, the kernel is
    asked about the pod's names, and about those of answers that pods have shared.

    `pod_addresses` gives all addresses of the pod that has a client's address.
    """

    def __init__(
        self,
        kernel: KernelCache | None,
        limits: Limits,
        pod_addresses: Callable[[bytes], Iterable[Address]] = lambda client: (),
    ) -> None:
        self._kernel, self._limits, self._pod_addresses = kernel, limits, pod_addresses
        self._lock = threading.Lock()
        self._replies: LRUCache[bytes, _Lookups] = LRUCache(limits.dns_clients)
        self._shared: LRUCache[bytes, tuple[str, ...]] = LRUCache(limits.dns_cached_addresses)
        self._departures: LRUCache[bytes, int] = LRUCache(limits.dns_clients)
        self._memo: dict[tuple[bytes, bytes], list[tuple[str, LookupTimes]]] = {}
        self._memo_expires = 0
        self._servers, self._least_seconds = frozenset[bytes](), 0

    def set_servers(self, servers: frozenset[bytes], least_seconds: int) -> None:
        """Sets whose answers count for `given_to`, and for how long at least."""
        self._servers, self._least_seconds = servers, least_seconds

    def note_reply(self, client: bytes, resolution: Resolution, when: int, server: bytes = b"") -> None:
        lifetime = (
            max(min(resolution.ttl, LONGEST_TTL), self._least_seconds, 1) if server in self._servers else 0
        )
        sources = self._addresses_of(client)
        with self._lock:
            for address in resolution.addresses:
                source = sources.get(address.version, client)
                if (lookups := self._replies.get(source)) is None:
                    lookups = self._replies[source] = LRUCache(self._limits.dns_client_addresses)
                names = lookups.setdefault(encode_address(address), {})
                earlier = names.pop(resolution.name, None)
                names[resolution.name] = LookupTimes(earlier.first if earlier else when, when, lifetime)
                if len(names) > self._limits.dns_address_names:
                    del names[next(iter(names))]

    def note_shared(self, resolution: Resolution) -> None:
        with self._lock:
            for address in map(encode_address, resolution.addresses):
                others = [name for name in self._shared.get(address, ()) if name != resolution.name]
                self._shared[address] = (resolution.name, *others[: self._limits.dns_address_names - 1])

    def note_departure(self, client: bytes, when: int) -> None:
        """Records that a pod has gone, so that its address's next owner inherits no name."""
        with self._lock:
            self._departures[client] = when
            self._memo = {}

    def name_for(self, client: bytes, address: bytes, when: int) -> str | None:
        """The name by which a client reached an address.

        Of several, it is the one that was looked up nearest before `when`.
        """
        if (now := time.monotonic_ns()) > self._memo_expires:
            self._memo, self._memo_expires = {}, now + _MEMO_NANOSECONDS
        if (lookups := self._memo.get((client, address))) is None:
            lookups = self._memo[client, address] = self._lookups(client, address)
        if not lookups:
            return None
        with self._lock:
            departed = self._departures.get(client, 0)
        ranked = [
            (first > when, abs(when - last) if last < when or first > when else 0, -first, name)
            for name, (first, last, _) in lookups
            if not last < departed < when
        ]
        return min(ranked)[-1] if ranked else None

    def addresses_for(self, client: bytes, name: str) -> list[bytes]:
        """The addresses of the latest reply that a client got for a name."""
        with self._lock:
            lookups = dict(self._replies.get(client) or {})
            times = {address: names[name].last for address, names in lookups.items() if name in names}
        return [address for address, last in times.items() if last == max(times.values())]

    def given_to(self, client: bytes) -> list[tuple[str, bytes, int]]:
        """The names and addresses that the configured server gave a client, and when each expires."""
        with self._lock:
            departed = self._departures.get(client, 0)
            # Hits of the cache do not count, since they are known only by name and not by address.
            return [
                (name, address, last // 10**9 + 1 + lifetime)
                for address, names in dict(self._replies.get(client) or {}).items()
                for name, (_, last, lifetime) in names.items()
                if lifetime and last > departed and "\\" not in name  # which may hide a dot within a label
            ]

    def _addresses_of(self, client: bytes) -> dict[int, bytes]:
        """A client's address in each family, since a dual-stack pod may ask over one and use the other."""
        own = {each.version: encode_address(each) for each in self._pod_addresses(client)}
        return own | {4 if client.startswith(IPV4_MAPPED_PREFIX) else 6: client}

    def _lookups(self, client: bytes, address: bytes) -> list[tuple[str, LookupTimes]]:
        with self._lock:
            spans = dict(self._replies[client].get(address, {})) if client in self._replies else {}
            shared = self._shared.get(address, ())
            departed = self._departures.get(client, 0)
        if names := {*spans, *shared}:
            for name, hits in self._hits(client, names):
                seen = spans.get(name, hits)
                # The address's next owner may have been given another answer for that name.
                if name in shared or not seen.last < departed < hits.last:
                    spans[name] = LookupTimes(min(seen.first, hits.first), max(seen.last, hits.last))
        return list(spans.items())

    def _hits(self, client: bytes, names: set[str]) -> Iterator[tuple[str, LookupTimes]]:
        """When the cache answered a client for these names, at either of its addresses."""
        if not self._kernel:
            return
        for asker, name in product(self._addresses_of(client).values(), names):
            if hits := self._kernel.hits(asker, name_id(name)):
                with self._lock:
                    departed = self._departures.get(asker, 0)
                # The callers mind the client's own departure, but its other address has one of its own.
                if asker == client or hits.last > departed:
                    yield name, hits
