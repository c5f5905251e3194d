"""The node's DNS cache, and the names that flow records carry."""

import time
from collections.abc import Collection
from typing import Any

from control.agent.startup.options import Options
from dataplane.addresses import Address, decode_address, encode_address
from dataplane.backend import Backend
from dataplane.backend_dns import Statistics
from dataplane.dns.cache import Cache
from dataplane.dns.learner import Learner
from dataplane.dns.names import ResolvedNames
from dataplane.errors import DataplaneError
from dataplane.observation import Histogram


def servers_to_cache(options: Options, cluster_servers: Collection[Address]) -> Collection[Address]:
    """The servers whose answers are cached: those of --dns-server, or else the cluster's."""
    if not options.dns_cache:
        return ()
    return [address for listed in options.dns_server for address in listed] or cluster_servers


class Dns:
    """Holds the DNS cache and the resolved names for the backend in use.

    Only the loop's thread may call `use` and `set_cluster_servers`. Any thread may call the rest.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._cache: Cache | None = None
        self._names = ResolvedNames(None, options.limits)
        self._backend: Backend | None = None

    def use(self, backend: Backend) -> None:
        """Start learning from the DNS replies that this backend sees."""
        if backend is self._backend:
            return
        kernel = backend.dns_cache
        is_shared = self._options.dns_cache_scope == "node"
        self._cache = Cache(kernel, self._options.dns_max_ttl, is_shared) if kernel else None
        if self._cache and not self._options.dns_cache:
            self._cache.set_servers(())
            self._cache = None
        self._names = ResolvedNames(kernel, self._options.limits)
        backend.dns_tap.start(Learner(self._names, self._cache, self._options.limits).take)
        self._backend = backend

    def set_cluster_servers(self, addresses: Collection[Address]) -> None:
        if self._cache:
            self._cache.set_servers(servers_to_cache(self._options, addresses))

    def forget_pod(self, addresses: Collection[Address]) -> None:
        for client in map(encode_address, addresses):
            self._names.note_departure(client, time.monotonic_ns())
            if self._cache:
                self._cache.forget(client)

    def maintain(self) -> None:
        if self._cache:
            self._cache.expire()

    def name_for(self, client: bytes, address: bytes, when: int) -> str | None:
        return self._names.name_for(client, address, when)

    def last_answer(self, client: Address, name: str) -> list[Address]:
        """The addresses that a local pod was last given for a name."""
        return list(
            filter(None, map(decode_address, self._names.addresses_for(encode_address(client), name)))
        )

    def entries(self) -> list[dict[str, Any]]:
        return self._required_cache().describe()

    def flush(self) -> dict[str, int]:
        return {"flushed": self._required_cache().flush()}

    def statistics(self) -> tuple[Statistics, int]:
        """The cache's counters, and its number of entries."""
        if (cache := self._cache) is None:
            return Statistics(0, 0, Histogram([], 0)), 0
        return cache.kernel.statistics(), cache.size()

    def _required_cache(self) -> Cache:
        if self._cache is None:
            why = (
                "only the eBPF backend has one" if self._options.dns_cache else "it runs with --no-dns-cache"
            )
            raise DataplaneError(f"the agent has no DNS cache: {why}")
        return self._cache
