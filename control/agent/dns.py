"""The node's DNS cache, and the names that flow records carry."""

import math
import time
from collections.abc import Collection
from typing import Any

from control.agent.startup.options import Options
from control.model.cluster import Cluster
from control.model.policy.compiler import dns_backends
from dataplane.addresses import Address, decode_address, encode_address
from dataplane.backend import Backend
from dataplane.backend_dns import Statistics
from dataplane.dns.cache import Cache
from dataplane.dns.learner import Learner
from dataplane.dns.names import ResolvedNames
from dataplane.domain_names import LONGEST_TTL, Learned
from dataplane.errors import DataplaneError
from dataplane.observation import Histogram
from dataplane.policy_state import host_prefix


def configured_servers(options: Options, cluster_servers: Collection[Address]) -> Collection[Address]:
    """The servers of --dns-server, or else the cluster's."""
    return [address for listed in options.dns_server for address in listed] or cluster_servers


def servers_to_cache(options: Options, cluster_servers: Collection[Address]) -> Collection[Address]:
    return configured_servers(options, cluster_servers) if options.dns_cache else ()


class Dns:
    """Holds the DNS cache and the resolved names for the backend in use.

    Only the loop's thread may call `use` and `follow_servers`. Any thread may call the rest.
    """

    def __init__(self, options: Options, cluster: Cluster) -> None:
        self._options, self._cluster = options, cluster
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
        self._names = ResolvedNames(kernel, self._options.limits, self._pod_addresses)
        backend.dns_tap.start(Learner(self._names, self._cache, self._options.limits).take)
        self._backend = backend

    def follow_servers(self) -> None:
        """Take the cluster's DNS servers as they are now. Call it only once its Services are known."""
        servers = configured_servers(self._options, self._cluster.dns_servers)
        least_seconds = math.ceil(min(self._options.domain_names_min_ttl, LONGEST_TTL))
        if self._cache:
            self._cache.set_servers(servers)
        if self._backend:
            self._backend.learned_addresses.set_servers(servers, least_seconds)
        # On netlink a reply is seen before it gets its Service's address back.
        endpoints = dns_backends(servers, self._cluster, lambda _: False) or ()
        senders = (*servers, *(each.address for each in endpoints))
        self._names.set_servers(frozenset(map(encode_address, senders)), least_seconds)

    def given_to(self, link: str) -> list[Learned]:
        """What the configured server gave a local pod, as far as it is remembered. The patterns are names."""
        pod = self._cluster.names.pod_on(link)
        clients = map(encode_address, pod.addresses if pod else ())
        return [Learned(link, *each) for client in clients for each in self._names.given_to(client)]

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

    def _pod_addresses(self, client: bytes) -> Collection[Address]:
        address = decode_address(client)
        pod = self._cluster.names.owner_of(host_prefix(address)) if address else None
        return pod.addresses if pod else ()

    def _required_cache(self) -> Cache:
        if self._cache is None:
            why = (
                "only the eBPF backend has one" if self._options.dns_cache else "it runs with --no-dns-cache"
            )
            raise DataplaneError(f"the agent has no DNS cache: {why}")
        return self._cache
