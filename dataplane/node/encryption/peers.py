"""The WireGuard link's peers. A Node is not quite a peer, since Nodes may share a key or an address."""

from collections.abc import Iterable
from typing import NamedTuple

from dataplane.addresses import Network
from dataplane.claims import Claims
from dataplane.kernel.rtnl_write import Writer
from dataplane.node.encryption.wireguard import PeerConfig, WireGuardDevice
from dataplane.node.tables import SyncedTable
from dataplane.problems import Problems
from dataplane.state import Endpoint


class NodeClaim(NamedTuple):
    """What a Node asks of WireGuard. `first_handshake` is None until its key has answered."""

    public_key: str
    endpoint: Endpoint
    networks: tuple[Network, ...]
    first_handshake: float | None


class WireGuardPeers(SyncedTable[str, PeerConfig]):
    """Keeps one peer for each public key.

    A machine that is registered under two names has one key, which gets the networks of both. An address that
    two keys claim goes to the one that answered last, since that machine has replaced the other.
    """

    noun = "WireGuard peer"

    def __init__(self, writer: Writer, problems: Problems, device: WireGuardDevice) -> None:
        super().__init__(writer, problems)
        self._device = device
        self._keys: Claims[str, NodeClaim] = Claims(_newest_first)
        self._networks: Claims[Network, NodeClaim] = Claims(_newest_first)

    def nodes_with(self, public_key: str) -> tuple[str, ...]:
        return self._keys.owners(public_key)

    def stage_node(self, name: str, claim: NodeClaim | None) -> None:
        """Replace what one Node asks for. `flush` then writes only the peers that this changes."""
        networks = dict.fromkeys(claim.networks, claim) if claim else {}
        contested = {*self._networks.keys_of(name), *networks}
        touched = {*self._keys.keys_of(name), *self._holders(contested)}
        self._keys.set(name, {claim.public_key: claim} if claim else {})
        self._networks.set(name, networks)
        for key in {*touched, *self._keys.keys_of(name), *self._holders(contested)}:
            config = self._config_of(key)
            self.stage(key, {key: config} if config else {})

    def read(self) -> dict[str, PeerConfig]:
        return self._device.read().configs()

    def _holders(self, networks: Iterable[Network]) -> list[str]:
        return [claim.public_key for claim in map(self._networks.get, networks) if claim]

    def _config_of(self, key: str) -> PeerConfig | None:
        if (claim := self._keys.get(key)) is None:
            return None
        wanted = (network for name in self._keys.owners(key) for network in self._networks.keys_of(name))
        won = frozenset(network for network in wanted if self._holders([network]) == [key])
        return PeerConfig(claim.endpoint.port, won, claim.endpoint.address)

    def _put(self, key: str, value: PeerConfig) -> None:
        self._device.put_peer(key, value)

    def _delete(self, key: str) -> None:
        self._device.delete_peer(key)


def _newest_first(claim: NodeClaim) -> tuple[bool, float]:
    return claim.first_handshake is None, -(claim.first_handshake or 0)
