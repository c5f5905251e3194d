"""Keeps Services and host ports from cutting the node off from the API server."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from control.model.exposure import Exposure, ExposureKind, NodeContext
from dataplane.addresses import Address, host_network
from dataplane.state import Endpoint, Frontend, FrontendKey, Protocol

API_SERVICE = "default/kubernetes"


@dataclass(frozen=True)
class ApiGuard:
    """The addresses at which this node reaches the API server, and what a Service may do there.

    `cluster_ips` and `servers` are the frontends and endpoints of `default/kubernetes`. `dialled` holds the
    addresses that the agent and the kubelet are configured with. One of those may be a load balancer that
    works only as a Service. Such a Service is programmed if it leads to `servers`, except while the agent
    gets no answers (`is_cut_off`).
    """

    cluster_ips: frozenset[FrontendKey] = frozenset()
    servers: frozenset[Endpoint] = frozenset()
    dialled: frozenset[Endpoint] = frozenset()
    is_cut_off: bool = False

    def with_service(self, exposures: Mapping[FrontendKey, Exposure]) -> "ApiGuard":
        """Return a guard that knows these exposures of `default/kubernetes`."""
        own = {key: each.frontend for key, each in exposures.items() if each.kind is ExposureKind.CLUSTER_IP}
        servers = frozenset(backend for frontend in own.values() for backend in frontend.backends)
        return replace(self, cluster_ips=frozenset(own), servers=servers)

    @cached_property
    def keys(self) -> frozenset[FrontendKey]:
        return self.cluster_ips | {FrontendKey(*each, Protocol.TCP) for each in self.servers | self.dialled}

    @cached_property
    def addresses(self) -> frozenset[Address]:
        return frozenset(key.address for key in self.keys)

    @cached_property
    def hosts(self) -> frozenset[Address]:
        """The addresses that a machine may have, even if some Service names one as its ClusterIP."""
        return frozenset(key.address for key in self.keys - self.cluster_ips)

    @cached_property
    def _ports(self) -> set[int]:
        return {key.port for key in self.keys}

    def guarded_among(self, keys: Iterable[FrontendKey]) -> list[FrontendKey]:
        return [key for key in keys if key.port in self._ports and key in self.keys]  # addresses hash slowly

    def admit(
        self, owner: str, exposures: Mapping[FrontendKey, Exposure], here: NodeContext
    ) -> tuple[dict[FrontendKey, Exposure], list[FrontendKey]]:
        """Split an owner's exposures into those to program and those that lead away from the API server."""
        admitted, refused = dict(exposures), []
        for key in self.guarded_among(exposures):
            exposure = exposures[key]
            if owner == API_SERVICE and exposure.kind is ExposureKind.CLUSTER_IP:
                continue
            del admitted[key]
            if key in self.cluster_ips or self.servers.isdisjoint(exposure.frontend.backends):
                refused.append(key)
            elif not self.is_cut_off and Endpoint(key.address, key.port) not in self.servers:
                admitted[key] = exposure._replace(frontend=self._only_to_servers(exposure.frontend, here))
        return admitted, refused

    def _only_to_servers(self, frontend: Frontend, here: NodeContext) -> Frontend:
        outsiders, ranges = frontend.outsider_backends, frontend.source_ranges
        if ranges:
            version = next(iter(ranges)).version
            ranges |= {host_network(address) for address in here.addresses if address.version == version}
        return replace(
            frontend,
            backends=frontend.backends & self.servers,
            outsider_backends=outsiders and outsiders & self.servers,
            source_ranges=ranges,
        )
