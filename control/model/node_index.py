"""Tells which node has an address, or the pod CIDR that it is in."""

from collections.abc import Iterable, Iterator

from dataplane.addresses import Address, encode_address, gateway_of
from dataplane.state import Peer

_Key = bytes | tuple[int, int]  # an address, or a network's host bits and what is left without them


class NodeIndex:
    """An index of the nodes' addresses and pod CIDRs. One thread writes and any may read.

    Addresses are the 16 bytes that a flow record holds. Of several nodes that claim one, the latest wins.
    """

    def __init__(self, own_name: str) -> None:
        self._own_name = own_name
        self._own_addresses: frozenset[bytes] = frozenset()
        self._peers: dict[str, Peer] = {}
        self._claimants: dict[_Key, tuple[str, ...]] = {}
        self._host_bits: tuple[int, ...] = ()  # of the pod CIDRs seen so far

    def set_node(self, name: str, peer: Peer | None) -> None:
        if peer == (former := self._peers.get(name)):
            return
        before, after = set(_keys_of(former)), set(_keys_of(peer))
        for key in before - after:
            if others := tuple(each for each in self._claimants[key] if each != name):
                self._claimants[key] = others
            else:
                del self._claimants[key]
        for key in after - before:
            self._claimants[key] = (name, *self._claimants.get(key, ()))
        self._host_bits = tuple(sorted({*self._host_bits, *(k[0] for k in after if isinstance(k, tuple))}))
        if peer:
            self._peers[name] = peer
        else:
            del self._peers[name]

    def set_own_addresses(self, addresses: Iterable[Address]) -> None:
        """Set the addresses of this node's links, which its Node need not list."""
        self._own_addresses = frozenset(map(encode_address, addresses))

    def peer(self, name: str) -> Peer | None:
        return self._peers.get(name)

    def node_at(self, address: bytes) -> str | None:
        """The node whose own address this is."""
        if address in self._own_addresses:
            return self._own_name
        return claimants[0] if (claimants := self._claimants.get(address)) else None

    def node_hosting(self, address: bytes) -> str | None:
        """The node whose pod CIDR holds the address."""
        number = int.from_bytes(address, "big")
        for bits in self._host_bits:
            if claimants := self._claimants.get((bits, number >> bits)):
                return claimants[0]
        return None


def _keys_of(peer: Peer | None) -> Iterator[_Key]:
    if peer:
        yield from map(encode_address, (*peer.addresses, *map(gateway_of, peer.pod_cidrs)))
        for cidr in peer.pod_cidrs:
            bits = cidr.max_prefixlen - cidr.prefixlen
            yield bits, int.from_bytes(encode_address(cidr.network_address), "big") >> bits
