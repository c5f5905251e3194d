"""Whose a packed address is, and which ones are frontends."""

from collections import defaultdict
from collections.abc import Container, Mapping

from dataplane.addresses import Network, gateway_of, host_network
from dataplane.observation import CLIENTS
from dataplane.state import LocalNode

POD, NODE, PEER, OUTSIDE = range(4)
CLIENT_AT = tuple(map(CLIENTS.index, ("local", "local", "cluster", "outside")))

Shape = tuple[int, int]
"""Of a network: the bytes of an address, and the bits that are the host's."""

_REMEMBERED_ADDRESSES = 16_384
_LOOPBACK = 127


def prefix_of(network: Network) -> tuple[Shape, int]:
    host_bits = network.max_prefixlen - network.prefixlen
    return (network.max_prefixlen // 8, host_bits), int(network.network_address) >> host_bits


class AddressKinds(dict[bytes, int]):
    """Indexing finds an address's place, and remembers it. So a change of `peers` needs a new one."""

    def __init__(self, node: LocalNode, peers: Mapping[Shape, Container[int]]) -> None:
        own: defaultdict[tuple[Shape, int], set[int]] = defaultdict(set)
        hosts = map(host_network, [*node.addresses, *map(gateway_of, node.pod_cidrs)])
        for place, networks in ((POD, node.pod_cidrs), (NODE, hosts)):
            for shape, prefix in map(prefix_of, networks):
                own[shape, place].add(prefix)
        every = {**own, **{(shape, PEER): prefixes for shape, prefixes in peers.items()}}
        self._longest_first = [(*shape, place, every[shape, place]) for shape, place in sorted(every)]

    def __missing__(self, address: bytes) -> int:
        if len(self) >= _REMEMBERED_ADDRESSES:
            self.clear()
        place = self[address] = self._find(address)
        return place

    def _find(self, address: bytes) -> int:
        number = int.from_bytes(address, "big")
        for size, host_bits, place, prefixes in self._longest_first:
            if size == len(address) and number >> host_bits in prefixes:
                return place
        is_loopback = address[0] == _LOOPBACK if len(address) == 4 else number == 1
        return NODE if is_loopback else OUTSIDE
