"""Tells whether a packed address is a local pod's, this node's, a peer node's or from outside."""

from collections import defaultdict
from collections.abc import Container, Mapping

from dataplane.addresses import Network, gateway_of, host_network
from dataplane.observation import CLIENTS
from dataplane.state import LocalNode

POD, NODE, PEER, OUTSIDE = range(4)
# By kind of address, the index in `CLIENTS` that a flow record gives such a client.
CLIENT_AT = tuple(map(CLIENTS.index, ("local", "local", "cluster", "outside")))

Shape = tuple[int, int]
"""A network's address size in bytes, and its number of host bits."""

_REMEMBERED_ADDRESSES = 16_384
_LOOPBACK = 127


def shape_and_prefix(network: Network) -> tuple[Shape, int]:
    """Returns the network's shape, and its address without the host bits."""
    host_bits = network.max_prefixlen - network.prefixlen
    return (network.max_prefixlen // 8, host_bits), int(network.network_address) >> host_bits


class AddressKinds(dict[bytes, int]):
    """Maps a packed address to `POD`, `NODE`, `PEER` or `OUTSIDE`, by the longest prefix.

    It caches its answers, so a change of `peers` needs a new instance.
    """

    def __init__(self, node: LocalNode, peers: Mapping[Shape, Container[int]]) -> None:
        own: defaultdict[tuple[Shape, int], set[int]] = defaultdict(set)
        hosts = map(host_network, [*node.addresses, *map(gateway_of, node.pod_cidrs)])
        for kind, networks in ((POD, node.pod_cidrs), (NODE, hosts)):
            for shape, prefix in map(shape_and_prefix, networks):
                own[shape, kind].add(prefix)
        every = {**own, **{(shape, PEER): prefixes for shape, prefixes in peers.items()}}
        self._longest_first = [(*shape, kind, every[shape, kind]) for shape, kind in sorted(every)]

    def __missing__(self, address: bytes) -> int:
        if len(self) >= _REMEMBERED_ADDRESSES:
            self.clear()
        kind = self[address] = self._find(address)
        return kind

    def _find(self, address: bytes) -> int:
        number = int.from_bytes(address, "big")
        for size, host_bits, kind, prefixes in self._longest_first:
            if size == len(address) and number >> host_bits in prefixes:
                return kind
        is_loopback = address[0] == _LOOPBACK if len(address) == 4 else number == 1
        return NODE if is_loopback else OUTSIDE
