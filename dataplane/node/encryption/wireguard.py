"""The WireGuard link. Its private key exists only in the kernel, so it lasts as long as the link does."""

import errno
import secrets
import struct
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_network
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError, WireGuard
from pyroute2.netlink import NETLINK_GENERIC

from dataplane.addresses import Address, Network
from dataplane.errors import DataplaneError
from dataplane.kernel import nlmsg, rtnl_read
from dataplane.kernel.links import index_of
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import WIREGUARD_NAME
from dataplane.node.tunnel import ensure_gateways

# Keepalives start the handshake without traffic, and hold a stateful firewall open.
KEEPALIVE_SECONDS = 25

_KEY_BYTES = 32
_GENLMSG, _GET_DEVICE = struct.Struct("4x"), bytes([0, 1])  # command and version
_DEVICE_NAME, _DEVICE_PUBLIC_KEY, _DEVICE_PORT, _DEVICE_PEERS = 2, 4, 6, 8
_PEER_KEY, _PEER_ENDPOINT, _PEER_KEEPALIVE, _PEER_HANDSHAKE = 1, 4, 5, 6
_PEER_RECEIVED, _PEER_SENT, _PEER_NETWORKS = 7, 8, 9
_NETWORK_ADDRESS, _NETWORK_LENGTH = 2, 3


@dataclass(frozen=True)
class PeerConfig:
    """What WireGuard is told of a peer. `networks` are its allowed IPs.

    `address` is not compared, since WireGuard follows a peer that sends from another.
    """

    port: int
    networks: frozenset[Network]
    address: Address | None = field(default=None, compare=False)
    keepalive_seconds: int = KEEPALIVE_SECONDS


class Counters(NamedTuple):
    """A peer's bytes so far, and the Unix time of its last handshake, which is 0 before the first."""

    handshake: int
    received: int
    sent: int


@dataclass
class Device:
    """The link's settings as the kernel has them. Peers are by public key, and are decoded on demand."""

    public_key: str | None
    port: int
    peers: dict[str, nlmsg.Attributes]

    def counters(self) -> dict[str, Counters]:
        fields = (_PEER_HANDSHAKE, _PEER_RECEIVED, _PEER_SENT)
        return {
            key: Counters(*(struct.unpack_from("=Q", peer[each])[0] for each in fields))
            for key, peer in self.peers.items()
        }

    def configs(self) -> dict[str, PeerConfig]:
        return {
            key: PeerConfig(
                port=int.from_bytes(peer.get(_PEER_ENDPOINT, b"")[2:4], "big"),
                networks=frozenset(_networks_in(peer.get(_PEER_NETWORKS, b""))),
                keepalive_seconds=struct.unpack("=H", peer[_PEER_KEEPALIVE])[0],
            )
            for key, peer in self.peers.items()
        }


class WireGuardDevice:
    """Creates, reads and configures the link. Only the thread that first uses it may do so."""

    def __init__(self, iproute: IPRoute, writer: Writer) -> None:
        self._iproute, self._writer = iproute, writer

    def ensure(self, port: int, mtu: int, gateways: tuple[Address, ...]) -> Device:
        """Create or repair the link. One that has a key keeps it."""
        with explained(f"set up the WireGuard link {WIREGUARD_NAME}"):
            if not index_of(WIREGUARD_NAME):
                self._create(mtu)
            link = rtnl_read.link_named(WIREGUARD_NAME)
            if link.kind != "wireguard":
                raise DataplaneError(f"the link {WIREGUARD_NAME} is another program's: delete or rename it")
            device = self.read()
            if device.public_key is None:
                private_key = b64encode(secrets.token_bytes(_KEY_BYTES)).decode()
                self._socket.set(WIREGUARD_NAME, private_key=private_key)
            with explained(f"bring {WIREGUARD_NAME} up on UDP port {port} (--wireguard-port)"):
                if device.port != port:
                    self._socket.set(WIREGUARD_NAME, listen_port=port)
                if not link.is_up or link.mtu != mtu:
                    self._iproute.link("set", index=link.ifindex, mtu=mtu, state="up")
            ensure_gateways(self._writer, WIREGUARD_NAME, link.ifindex, gateways)
            return device if device.public_key and device.port == port else self.read()

    def read(self) -> Device:
        """Read the link and its peers. pyroute2 takes ten times as long to decode them."""
        name = nlmsg.pack_attribute(_DEVICE_NAME, f"{WIREGUARD_NAME}\0".encode())
        parts = nlmsg.dump(
            self._socket.prid, _GENLMSG, header=_GET_DEVICE, selectors=name, protocol=NETLINK_GENERIC
        )
        peers: dict[str, nlmsg.Attributes] = {}
        for _, part in parts:
            for _, packed in nlmsg.attribute_list(part.get(_DEVICE_PEERS, b"")):
                found = nlmsg.attributes(packed)
                peer = peers.setdefault(b64encode(found[_PEER_KEY]).decode(), found)
                if peer is not found:  # its networks go on in the next message
                    peer[_PEER_NETWORKS] = peer.get(_PEER_NETWORKS, b"") + found.get(_PEER_NETWORKS, b"")
        settings = parts[0][1]
        public_key = b64encode(settings.get(_DEVICE_PUBLIC_KEY, b"")).decode()
        return Device(public_key or None, struct.unpack("=H", settings[_DEVICE_PORT])[0], peers)

    def put_peer(self, public_key: str, config: PeerConfig) -> None:
        peer = {
            "public_key": public_key,
            "endpoint_addr": str(config.address),
            "endpoint_port": config.port,
            "persistent_keepalive": config.keepalive_seconds,
            "replace_allowed_ips": True,
            "allowed_ips": list(map(str, config.networks)),
        }
        self._socket.set(WIREGUARD_NAME, peer=peer)

    def delete_peer(self, public_key: str) -> None:
        self._socket.set(WIREGUARD_NAME, peer={"public_key": public_key, "remove": True})

    @cached_property
    def _socket(self) -> WireGuard:
        return WireGuard()

    def _create(self, mtu: int) -> None:
        try:
            self._iproute.link("add", ifname=WIREGUARD_NAME, kind="wireguard", mtu=mtu)
        except NetlinkError as error:
            if error.code != errno.EOPNOTSUPP:
                raise
            raise DataplaneError("this kernel has no WireGuard: install its module `wireguard`") from None


def is_link_up() -> bool:
    with explained(f"read {WIREGUARD_NAME}", tolerate=(errno.ENODEV,)):
        link = rtnl_read.link_named(WIREGUARD_NAME)
        return link.kind == "wireguard" and link.is_up
    return False


def remove_link(iproute: IPRoute) -> None:
    with explained(f"delete {WIREGUARD_NAME}", tolerate=(errno.ENODEV,)):
        iproute.link("del", ifname=WIREGUARD_NAME)


def _networks_in(packed: bytes) -> Iterator[Network]:
    for _, entry in nlmsg.attribute_list(packed):
        found = nlmsg.attributes(entry)
        yield ip_network((found[_NETWORK_ADDRESS], found[_NETWORK_LENGTH][0]))
