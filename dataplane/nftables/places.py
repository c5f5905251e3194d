"""Whose a packed address is, and which ones are frontends."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping

from dataplane.addresses import Address, Network, gateway_of, host_network
from dataplane.observation import CLIENTS
from dataplane.state import Frontend, FrontendKey, LocalNode, PeerPath

POD, NODE, PEER, OUTSIDE = range(4)
CLIENT_AT = tuple(map(CLIENTS.index, ("local", "local", "cluster", "outside")))

Dialled = tuple[bytes, int, int]
"""Address, port and protocol."""

_REMEMBERED_ADDRESSES = 16_384
_REMEMBERED_FRONTENDS = 8192
_LOOPBACK = 127


class Places(dict[bytes, int]):
    """Indexing finds an address's place, and remembers it."""

    def __init__(self, node: LocalNode, peers: Iterable[PeerPath]) -> None:
        self._prefixes: defaultdict[tuple[int, int], dict[int, int]] = defaultdict(dict)
        for path in peers:
            self._add(path.pod_cidrs, PEER)
            self._add_hosts([*path.direct_addresses, *path.tunnelled_addresses, path.tunnel_address], PEER)
        self._add(node.pod_cidrs, POD)
        self._add_hosts([*node.addresses, *map(gateway_of, node.pod_cidrs)], NODE)
        self._longest_first = sorted(self._prefixes.items())

    def __missing__(self, address: bytes) -> int:
        if len(self) >= _REMEMBERED_ADDRESSES:
            self.clear()
        place = self[address] = self._find(address)
        return place

    def _find(self, address: bytes) -> int:
        number = int.from_bytes(address, "big")
        for (size, host_bits), places in self._longest_first:
            if size == len(address) and (place := places.get(number >> host_bits)) is not None:
                return place
        is_loopback = address[0] == _LOOPBACK if len(address) == 4 else number == 1
        return NODE if is_loopback else OUTSIDE

    def _add(self, networks: Iterable[Network], place: int) -> None:
        for network in networks:
            host_bits = network.max_prefixlen - network.prefixlen
            prefix = int(network.network_address) >> host_bits
            self._prefixes[network.max_prefixlen // 8, host_bits][prefix] = place

    def _add_hosts(self, addresses: Iterable[Address | None], place: int) -> None:
        self._add((host_network(address) for address in addresses if address), place)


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
        while len(self._removed) > _REMEMBERED_FRONTENDS:
            self._removed.popitem(last=False)

    def __contains__(self, dialled: Dialled) -> bool:
        return dialled in self._present or dialled in self._removed
