"""Chooses which of a Service's endpoints get its traffic."""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from control.model.addresses import parse_ip
from control.model.objects import EndpointConditions, EndpointHints, EndpointSlice, Hint, ServicePort
from dataplane.state import Endpoint

_VERSIONS = {"IPv4": 4, "IPv6": 6}
_NO_CONDITIONS = EndpointConditions()
_NO_HINTS = EndpointHints()


class Candidate(NamedTuple):
    """An endpoint of one Service port, with all that decides whether it becomes a backend."""

    endpoint: Endpoint
    ready: bool
    draining: bool  # serving, though terminating
    node_name: str | None
    hints: EndpointHints


def check_slice(endpoint_slice: EndpointSlice) -> None:
    """Raises ValueError unless every address that is used is one of the slice's family."""
    if version := _VERSIONS.get(endpoint_slice.address_type):
        for entry in endpoint_slice.endpoints or ():
            if entry.addresses and parse_ip(entry.addresses[0]).version != version:
                raise ValueError(f"{entry.addresses[0]} is not an {endpoint_slice.address_type} address")


def candidates_for(port: ServicePort, version: int, slices: Iterable[EndpointSlice]) -> list[Candidate]:
    """List the endpoints of one Service port in one family. An endpoint may be listed twice.

    Only an endpoint's first address counts, as in kube-proxy.
    """
    wanted = (port.name or "", port.protocol or "TCP")
    candidates = []
    for endpoint_slice in slices:
        if _VERSIONS.get(endpoint_slice.address_type) != version:
            continue
        offered = {(p.name or "", p.protocol or "TCP"): p.port for p in endpoint_slice.ports or ()}
        if not (number := offered.get(wanted)):
            continue
        for entry in endpoint_slice.endpoints or ():
            if entry.addresses:
                conditions = entry.conditions or _NO_CONDITIONS
                candidates.append(
                    Candidate(
                        Endpoint(parse_ip(entry.addresses[0]), number),
                        ready=conditions.ready is not False,
                        draining=conditions.serving is not False and bool(conditions.terminating),
                        node_name=entry.node_name,
                        hints=entry.hints or _NO_HINTS,
                    )
                )
    return candidates


def cluster_backends(
    candidates: Collection[Candidate], node_name: str, zone: str | None
) -> frozenset[Endpoint]:
    """Choose backends for the traffic policy Cluster: by node hints, else by zone hints, else all."""
    ready = [candidate for candidate in candidates if candidate.ready]
    return (
        _hinted(ready, node_name, lambda hints: hints.for_nodes)
        or _hinted(ready, zone, lambda hints: hints.for_zones)
        or _ready_or_draining(candidates)
    )


def local_backends(candidates: Collection[Candidate], node_name: str) -> frozenset[Endpoint]:
    """Choose backends for the traffic policy Local."""
    return _ready_or_draining([candidate for candidate in candidates if candidate.node_name == node_name])


def _hinted(
    ready: Collection[Candidate],
    here: str | None,
    hints_of: Callable[[EndpointHints], tuple[Hint, ...] | None],
) -> frozenset[Endpoint]:
    """Return the endpoints that are hinted for `here`. Hints count only if every ready endpoint has some."""
    if not here or not all(hints_of(candidate.hints) for candidate in ready):
        return frozenset()
    return frozenset(
        candidate.endpoint for candidate in ready if Hint(here) in (hints_of(candidate.hints) or ())
    )


def _ready_or_draining(candidates: Collection[Candidate]) -> frozenset[Endpoint]:
    ready = frozenset(candidate.endpoint for candidate in candidates if candidate.ready)
    return ready or frozenset(candidate.endpoint for candidate in candidates if candidate.draining)
