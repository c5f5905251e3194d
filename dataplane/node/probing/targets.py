"""What is probed, and from where, as plain values."""

from dataclasses import dataclass
from typing import NamedTuple

from dataplane.addresses import Address, Network
from dataplane.state import Peer, Tunnel


class Path(NamedTuple):
    """The way to one pod CIDR. A `switchable` one may be direct or tunnelled, as the probes decide."""

    cidr: Network
    tunnelled: bool
    switchable: bool = False


class Target(NamedTuple):
    """A peer, with the address of its tunnel if this node's can reach that."""

    peer: Peer
    remote: Address | None
    paths: tuple[Path, ...]

    def address(self, version: int) -> Address | None:
        return next((address for address in self.peer.addresses if address.version == version), None)


@dataclass(frozen=True)
class Origin:
    """This node. `mtu` is the largest packet that its pods send, and `uplinks` are indexes of links."""

    pod_cidrs: tuple[Network, ...]
    tunnel: Tunnel | None
    vxlan_id: int
    mtu: int
    uplinks: frozenset[int]


def spare_address_of(pod_cidr: Network) -> Address:
    """An address of a pod CIDR that neither a pod nor the node gets. In IPv4, flannel holds the first."""
    return pod_cidr.broadcast_address if pod_cidr.version == 4 else pod_cidr.network_address
