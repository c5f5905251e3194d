"""Turns the desired state into elements of the table's sets and maps. It does no I/O."""

from collections.abc import Collection, Iterable, Iterator
from itertools import pairwise

from dataplane.addresses import SOCKET_FAMILY, Address, Network
from dataplane.kernel.netfilter.sets import (
    Elements,
    disjoint,
    element_additions,
    element_changes,
    no_elements,
    quoted_link,
    text_of,
)
from dataplane.nftables.affinity import backend_hash
from dataplane.nftables.ruleset.names import EVERYONE, OUTSIDERS, RANGE_SETS, TABLE
from dataplane.nftables.ruleset.services import affinity_update_chain, random_choice_chain
from dataplane.state import Endpoint, Frontend, FrontendKey, LocalNode, PeerPath, PodLink, Uplink


def of_frontends(frontends: Iterable[tuple[FrontendKey, Frontend]]) -> Elements:
    elements = no_elements()
    for key, frontend in frontends:
        _add_frontend(elements, key, frontend)
    return elements


def of_cluster_ips(addresses: Iterable[Address]) -> Elements:
    elements = no_elements()
    _add_addresses(elements, "cluster_ips", addresses)
    return elements


def chains_for(frontends: Collection[Frontend]) -> set[str]:
    """Returns the declarations of the shared chains that these frontends lead to."""
    sizes = {len(listed or ()) for each in frontends for listed in (each.backends, each.outsider_backends)}
    timeouts = {frontend.affinity.seconds for frontend in frontends if frontend.affinity}
    return {*map(random_choice_chain, sizes - {0}), *map(affinity_update_chain, timeouts)}


def of_pods(pods: Iterable[PodLink]) -> Elements:
    elements = no_elements()
    for pod in pods:
        link = quoted_link(pod.name)
        for address in pod.addresses:
            elements[f"pods{address.version}"][f"{link} . {text_of(address)}"] = ""
    return elements


def of_node(node: LocalNode) -> Elements:
    elements = no_elements()
    _add_ranges(elements, "local_pods", node.pod_cidrs)
    _add_ranges(elements, "unmasqueraded", node.unmasqueraded)
    _add_addresses(elements, "own_addresses", node.addresses)
    for link in node.links:
        elements["links"][str(link.ifindex)] = ""
        for source in link.sources:
            elements[f"sources{source.version}"][str(link.ifindex)] = text_of(source)
        for first, last, source in _flattened(link.route_sources):
            key = f"{link.ifindex} . {text_of(first)}-{text_of(last)}"
            elements[f"route_sources{source.version}"][key] = text_of(source)
    elements["links"].update(dict.fromkeys((str(link.ifindex) for link in node.inbound_links), ""))
    if tunnel := node.tunnel:
        _add_own_link(elements, "tunnel_link", tunnel.link)
        elements["tunnel_port"][str(tunnel.port)] = ""
        _add_addresses(elements, "tunnel_address", [tunnel.address])
    if wireguard := node.wireguard:
        _add_own_link(elements, "wireguard_link", wireguard.link)
        _add_addresses(elements, "wireguard_sources", wireguard.addresses)
    return elements


def of_peers(paths: Collection[PeerPath]) -> Elements:
    elements = of_peer_addresses(paths)
    _add_ranges(elements, "peer_pods", [cidr for path in paths for cidr in path.pod_cidrs])
    return elements


def of_peer_addresses(paths: Collection[PeerPath]) -> Elements:
    elements = no_elements()
    _add_addresses(elements, "peer_addresses", (each for path in paths for each in path.direct_addresses))
    _add_addresses(elements, "tunnelled_addresses", (a for path in paths for a in path.tunnelled_addresses))
    _add_addresses(elements, "tunnel_peers", (path.tunnel_address for path in paths if path.tunnel_address))
    return elements


def additions(elements: Elements) -> str:
    """Returns the nft commands that add `elements`."""
    return element_additions(TABLE, elements)


def difference(old: Elements, new: Elements) -> str:
    """Returns the nft commands that turn `old` into `new`."""
    return element_changes(TABLE, old, new, RANGE_SETS)


def _add_frontend(elements: Elements, key: FrontendKey, frontend: Frontend) -> None:
    v, name = key.address.version, f"{text_of(key.address)} . {key.protocol.value} . {key.port}"
    for clients, backends in ((EVERYONE, frontend.backends), (OUTSIDERS, frontend.outsider_backends)):
        if backends is not None:
            elements[f"{clients}sizes{v}"][name] = str(len(backends))
            indexed = elements[f"{clients}backends{v}"]
            for position, backend in enumerate(sorted(map(_backend_text, backends))):
                indexed[f"{name} . {position}"] = backend
            for endpoint in backends if frontend.affinity else ():
                indexed[f"{name} . {backend_hash(endpoint)}"] = _backend_text(endpoint)
    if frontend.drops_when_empty:
        elements[f"dropping{v}"][name] = ""
    if frontend.affinity:
        elements[f"affinity_ids{v}"][name] = str(frontend.affinity.id)
        elements[f"affinity_seconds{v}"][name] = str(frontend.affinity.seconds)
    if frontend.source_ranges is not None:
        elements[f"guarded{v}"][name] = ""
        for network in disjoint(frontend.source_ranges, v):
            elements[f"admitted{v}"][f"{name} . {network}"] = ""


def _add_own_link(elements: Elements, name: str, link: Uplink) -> None:
    elements[name][quoted_link(link.name)] = ""
    for source in link.sources:
        elements[f"own_link_sources{source.version}"][quoted_link(link.name)] = text_of(source)


def _backend_text(endpoint: Endpoint) -> str:
    return f"{text_of(endpoint.address)} . {endpoint.port}"


def _add_addresses(elements: Elements, name: str, addresses: Iterable[Address]) -> None:
    for address in addresses:
        elements[f"{name}{address.version}"][text_of(address)] = ""


def _add_ranges(elements: Elements, name: str, networks: Collection[Network]) -> None:
    for version in SOCKET_FAMILY:
        elements[f"{name}{version}"] = dict.fromkeys(disjoint(networks, version), "")


def _flattened(sources: Collection[tuple[Network, Address]]) -> Iterator[tuple[Address, Address, Address]]:
    """Yields first address, last address and source of ranges that do not overlap. An inner network wins."""
    for version in SOCKET_FAMILY:
        entries = [
            (int(net[0]), int(net[-1]) + 1, source) for net, source in sources if net.version == version
        ]
        upcoming = sorted(entries, key=lambda entry: (-entry[0], entry[1]))
        enclosing: list[tuple[int, int, Address]] = []
        for start, end in pairwise(sorted({bound for entry in entries for bound in entry[:2]})):
            enclosing = [entry for entry in enclosing if entry[1] > start]
            while upcoming and upcoming[-1][0] == start:
                enclosing.append(upcoming.pop())
            if enclosing:
                source = enclosing[-1][2]
                yield type(source)(start), type(source)(end - 1), source
