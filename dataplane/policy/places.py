"""Whose a packed address is, and which ones are frontends."""

from collections import OrderedDict, defaultdict
from collections.abc import Container, Mapping

from dataplane.addresses import Network, gateway_of, host_network
from dataplane.limits import FORMER_NAMES
from dataplane.observation import CLIENTS
from dataplane.state import Frontend, FrontendKey, LocalNode

POD, NODE, PEER, OUTSIDE = range(4)
CLIENT_AT = tuple(map(CLIENTS.index, ("local", "local", "cluster", "outside")))

Dialled = tuple[bytes, int, int]
"""Address, port and protocol."""
Shape = tuple[int, int]
"""Of a network: the bytes of an address, and the bits that are the host's."""

_REMEMBERED_ADDRESSES = 16_384
_LOOPBACK = 127


def prefix_of(network: Network) -> tuple[Shape, int]:
    host_bits = network.max_prefixlen - network.prefixlen
    return (network.max_prefixlen // 8, host_bits), int(network.network_address) >> host_bits


class Places(dict[bytes, int]):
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


class KnownFrontends:
    """They tell our translations from others', since an ended flow's message lacks its labels.

    Flows outlive their Service, so the last ones that were removed still count.
    """

    def __init__(self) -> None:
        self._present: set[Dialled] = set()
        self._removed: OrderedDict[Dialled, None] = OrderedDict()

    def update(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        for key, frontend in changes.items():
            dialled = key.address.packed, key.port, key.protocol.value
            if frontend:
                self._present.add(dialled)
            elif dialled in self._present:
                self._removed[dialled] = None
                self._present.remove(dialled)
        while len(self._removed) > FORMER_NAMES.value:
            self._removed.popitem(last=False)

    def __contains__(self, dialled: Dialled) -> bool:
        return dialled in self._present or dialled in self._removed
