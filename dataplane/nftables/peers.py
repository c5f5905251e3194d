"""Keeps the table's elements for other nodes, and updates them a node at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from ipaddress import IPv4Address, IPv6Address
from typing import TypeVar

from dataplane.address_kinds import Shape, shape_and_prefix
from dataplane.addresses import host_network
from dataplane.kernel.netfilter.sets import Elements, no_elements, text_of
from dataplane.nftables.elements import difference, of_peer_addresses
from dataplane.state import PeerPath

K = TypeVar("K")


class PeerElements:
    """The other nodes' addresses and pod CIDRs, with a count for each, since nodes may share them.

    `prefixes` holds all of them in the form that `AddressKinds` reads.
    """

    def __init__(self) -> None:
        self.prefixes: defaultdict[Shape, Counter[int]] = defaultdict(Counter)
        self._paths: dict[str, PeerPath] = {}
        self._addresses: Counter[tuple[str, str]] = Counter()  # by set and element
        # By address, how many pod CIDRs begin less how many have just ended. Neighbours cancel out.
        self._edges: dict[int, Counter[int]] = {4: Counter(), 6: Counter()}
        self._ranges = no_elements()

    def all(self) -> Elements:
        return self._present(self._addresses)

    def paths(self) -> Iterable[PeerPath]:
        return self._paths.values()

    def update(self, changes: Mapping[str, PeerPath | None]) -> str:
        """Applies `changes`, and returns the commands that do the same to the table."""
        differing = {name: path for name, path in changes.items() if self._paths.get(name) != path}
        if not differing:
            return ""
        removed = [self._paths.pop(name) for name in differing if name in self._paths]
        added = {name: path for name, path in differing.items() if path}
        self._paths |= added
        touched = set(_addresses_of([*removed, *added.values()]))
        before = self._present(touched)
        # Additions first, so that a reader of `prefixes` never misses what stays.
        for paths, step in ((added.values(), 1), (removed, -1)):
            for path in paths:
                self._count(path, step)
        self._ranges = no_elements()
        for version, edges in self._edges.items():
            self._ranges[f"peer_pods{version}"] = dict.fromkeys(_ranges_of(edges, version), "")
        return difference(before, self._present(touched))

    def _present(self, addresses: Iterable[tuple[str, str]]) -> Elements:
        """Returns the elements for those of `addresses` that some peer has, and for all ranges."""
        elements = self._ranges.copy()
        for name, key in filter(self._addresses.__contains__, addresses):
            elements[name][key] = ""
        return elements

    def _count(self, path: PeerPath, step: int) -> None:
        for element in _addresses_of([path]):
            _add(self._addresses, element, step)
        for cidr in path.pod_cidrs:
            first = int(cidr.network_address)
            _add(self._edges[cidr.version], first, step)
            _add(self._edges[cidr.version], first + (1 << cidr.max_prefixlen - cidr.prefixlen), -step)
        hosts = filter(None, [*path.direct_addresses, *path.tunnelled_addresses, path.tunnel_address])
        for shape, prefix in map(shape_and_prefix, [*path.pod_cidrs, *map(host_network, hosts)]):
            _add(self.prefixes[shape], prefix, step)


def _add(counts: Counter[K], key: K, step: int) -> None:
    counts[key] += step
    if not counts[key]:
        del counts[key]


def _addresses_of(paths: list[PeerPath]) -> Iterator[tuple[str, str]]:
    return ((name, key) for name, members in of_peer_addresses(paths).items() for key in members)


def _ranges_of(edges: Mapping[int, int], version: int) -> Iterator[str]:
    """Yields merged ranges.

    The kernel refuses overlaps, and nft reads every range back before each change.
    """
    address = IPv4Address if version == 4 else IPv6Address
    first = depth = 0
    for edge in sorted(edges):
        if not depth:
            first = edge
        depth += edges[edge]
        if not depth:
            yield f"{text_of(address(first))}-{text_of(address(edge - 1))}"
