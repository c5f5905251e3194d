"""The sockets that probes leave and arrive by. The kernel shows none of them a packet of another protocol."""

import errno
import secrets
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from enum import Enum, auto
from typing import Any, NamedTuple

from dataplane.addresses import SOCKET_FAMILY, Address, gateway_of, parse_address
from dataplane.kernel import nlmsg
from dataplane.node.paths import ProbeConfig, spare_address_of, tunnel_mac
from dataplane.node.probing import packets
from dataplane.node.probing.packets import ETHERTYPE, ICMP, MESSAGE_ETHERTYPE, AgentMessage, EchoResponse

# IP_MTU_DISCOVER = IP_PMTUDISC_PROBE: never fragment, and ignore what the kernel believes of the path.
UNFRAGMENTED = {4: (socket.IPPROTO_IP, 10, 3), 6: (socket.IPPROTO_IPV6, 23, 3)}

_IP_PKTINFO, _IP_FREEBIND, _SO_SNDBUFFORCE, _SOL_RAW, _ICMP_FILTER = 8, 15, 32, 255, 1
_PKTINFO4, _PKTINFO6 = struct.Struct("=i4s4x"), struct.Struct("=16si")
# Limits, not allocations. What waits for a dead neighbour stays charged to its socket for seconds.
_SEND_BYTES, _RECEIVE_BYTES = 16 << 20, 2 << 20
_MOST_READS = 2000
_DISCARD_PORT = 9
_FIRST_NAT_PORT = 32768  # the eBPF datapath keeps a flow for echoes from this identifier on


class ArrivalLink(Enum):
    """The kind of link by which a response arrived."""

    UPLINK = auto()
    TUNNEL = auto()
    OTHER = auto()  # such as the tunnel of a previous CNI


class Arrival(NamedTuple):
    """A response to an echo, with its sender and the kind of link that it came by."""

    response: EchoResponse
    source: Address
    link: ArrivalLink


class ProbeSockets(ExitStack):
    """The prober's sockets, which send and read every kind of probe.

    A packet that cannot be sent counts as lost. `sent` counts those too.
    """

    def __init__(self, config: ProbeConfig) -> None:
        super().__init__()
        self.config, self.sent = config, 0
        self.identifier = 1 + secrets.randbelow(_FIRST_NAT_PORT - 1)
        self.gateways = {cidr.version: gateway_of(cidr) for cidr in config.pod_cidrs}
        self.messages: socket.socket | None = None
        self.ports: dict[int, int] = {}
        self._icmp: dict[int, socket.socket] = {}
        self._raw: dict[int, socket.socket] = {}
        self._udp: dict[int, socket.socket] = {}
        try:
            self._open_all()
        except OSError:
            self.close()
            raise

    def send_echo(self, destination: Address, sequence: int, size: int = 0, *, as_pod: bool = True) -> None:
        """Send an echo by the node's routes, and with `as_pod` from the pods' gateway address.

        A node with neither a tunnel nor a pod lacks that address, and sends from its own.
        """
        version, sender = destination.version, self._icmp[destination.version]
        source = self.gateways.get(version, destination)  # the kernel computes IPv6's checksum itself
        request = packets.echo(source, destination, self.identifier, sequence, size)
        self.sent += 1
        with suppress(OSError):
            if as_pod and (self.config.tunnel or _is_local_address(source)):
                sender.sendmsg([request], [_source_option(source)], 0, (str(destination), 0))
            else:
                sender.sendto(request, (str(destination), 0))

    def send_tunnelled_echo(
        self, remote: Address, destination: Address, sequence: int, size: int = 0
    ) -> None:
        """Send an echo through the tunnel, whatever the routes say.

        It is encapsulated here and not by the tunnel's link, so that no router may fragment it.
        """
        self._encapsulate(
            remote, ETHERTYPE[destination.version], self._echo_packet(destination, sequence, size)
        )

    def send_direct_echo(self, via: Address, destination: Address, sequence: int) -> None:
        """Send an echo straight to the node at `via`, whatever the routes say."""
        self._send(self._raw[via.version], self._echo_packet(destination, sequence), via, 0)

    def send_message(self, remote: Address, message: AgentMessage) -> None:
        self._encapsulate(remote, MESSAGE_ETHERTYPE, message.encode())

    def send_direct(self, via: Address, destination: Address, port: int, token: bytes) -> None:
        """Send probes between pod addresses straight to the node at `via`, whatever the routes say.

        The datagram passes a stateful firewall, since the peer sends its mirror image. But while the peer
        tunnels, IPv4's rp_filter admits only the spare address, to which it keeps a direct route.
        """
        version, payload = via.version, packets.direct_payload(token)
        datagram = packets.datagram(self.gateways[version], destination, (self.ports[version], port), payload)
        self._send(self._raw[version], datagram, via, 0)
        if version == 4:
            spare = next(spare_address_of(cidr) for cidr in self.config.pod_cidrs if cidr.version == 4)
            self._send(self._raw[4], packets.unasked_reply(spare, destination, payload), via, 0)

    def start_connection(self, destination: Address) -> socket.socket | None:
        """Start connecting to a TCP port that the peer's kernel refuses. The caller closes the socket."""
        self.sent += 1
        with suppress(OSError), ExitStack() as on_failure:
            connection = on_failure.enter_context(socket.socket(SOCKET_FAMILY[destination.version]))
            connection.setblocking(False)
            with suppress(OSError):
                connection.bind((str(self.gateways[destination.version]), 0))
            if connection.connect_ex((str(destination), _DISCARD_PORT)) == errno.EINPROGRESS:
                on_failure.pop_all()
                return connection
        return None

    def read_responses(self) -> Iterator[Arrival]:
        for version, receiver in self._icmp.items():
            for data, info, source in _read_queued(receiver):
                if info and (response := packets.parse_response(version, data)):
                    ifindex = _PKTINFO4.unpack(info)[0] if version == 4 else _PKTINFO6.unpack(info)[1]
                    yield Arrival(response, _address_in(source), self._link_at(ifindex))

    def read_datagrams(self) -> Iterator[tuple[bytes, Address]]:
        for receiver in self._udp.values():
            yield from ((data, _address_in(source)) for data, _, source in _read_queued(receiver))

    def read_messages(self) -> list[AgentMessage]:
        frames = _read_queued(self.messages) if self.messages else ()
        return [message for data, _, _ in frames if (message := AgentMessage.decode(data))]

    def _link_at(self, ifindex: int) -> ArrivalLink:
        if self.config.tunnel and ifindex == self.config.tunnel.link.ifindex:
            return ArrivalLink.TUNNEL
        return ArrivalLink.UPLINK if ifindex in self.config.uplinks else ArrivalLink.OTHER

    def _echo_packet(self, destination: Address, sequence: int, size: int = 0) -> bytes:
        source = self.gateways[destination.version]
        request = packets.echo(source, destination, self.identifier, sequence, size)
        return packets.ip_packet(source, destination, ICMP[destination.version], request)

    def _open_all(self) -> None:
        tunnel = self.config.tunnel
        for version in {*self.gateways, *([tunnel.address.version] if tunnel else [])}:
            self._icmp[version] = self._open(version, socket.SOCK_RAW, ICMP[version])
            _take_only_responses(self._icmp[version], version)
        if tunnel is None:
            return
        for version, gateway in self.gateways.items():
            self._raw[version] = self._open(version, socket.SOCK_RAW, socket.IPPROTO_RAW)
            self._udp[version] = self._open_udp(gateway)
            self.ports[version] = self._udp[version].getsockname()[1]
        self._underlay = self._open_udp(tunnel.address)
        self.messages = self.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM))
        self.messages.setblocking(False)
        nlmsg.set_buffer_size(self.messages, _RECEIVE_BYTES)
        self.messages.bind((tunnel.link.name, MESSAGE_ETHERTYPE))

    def _open(self, version: int, kind: int, protocol: int = 0) -> socket.socket:
        opened = self.enter_context(socket.socket(SOCKET_FAMILY[version], kind, protocol))
        opened.setblocking(False)
        opened.setsockopt(*UNFRAGMENTED[version])
        nlmsg.set_buffer_size(opened, _RECEIVE_BYTES)
        with suppress(PermissionError):  # in a user namespace
            opened.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _SEND_BYTES)
        return opened

    def _open_udp(self, address: Address) -> socket.socket:
        opened = self._open(address.version, socket.SOCK_DGRAM)
        opened.setsockopt(socket.IPPROTO_IP, _IP_FREEBIND, 1)
        opened.bind((str(address), 0))
        return opened

    def _encapsulate(self, remote: Address, ethertype: int, body: bytes) -> None:
        if tunnel := self.config.tunnel:
            macs = tunnel.link.mac, tunnel_mac(remote)
            frame = packets.vxlan_frame(self.config.vxlan_id, *macs, ethertype, body)
            self._send(self._underlay, frame, remote, tunnel.port)

    def _send(self, sender: socket.socket, data: bytes, address: Address, port: int) -> None:
        self.sent += 1
        with suppress(OSError):
            sender.sendto(data, (str(address), port))


def is_answered(connection: socket.socket) -> bool:
    """Whether the connection was refused or accepted. It can tell only once."""
    with suppress(OSError):
        return bool(connection.getpeername())
    return connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED


def _is_local_address(address: Address) -> bool:
    with suppress(OSError), socket.socket(SOCKET_FAMILY[address.version], socket.SOCK_DGRAM) as asker:
        asker.connect((str(address), _DISCARD_PORT))  # sends nothing; `bind` may be allowed any address
        return _address_in(asker.getsockname()) == address
    return False


def _take_only_responses(receiver: socket.socket, version: int) -> None:
    wanted = 1 << packets.ECHO_REPLY[version] | 1 << packets.UNREACHABLE[version]
    words = [~wanted >> shift & 0xFFFFFFFF for shift in range(0, 32 if version == 4 else 256, 32)]
    blocked = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    if version == 4:
        receiver.setsockopt(_SOL_RAW, _ICMP_FILTER, blocked)
        receiver.setsockopt(socket.IPPROTO_IP, _IP_PKTINFO, 1)
    else:
        receiver.setsockopt(socket.IPPROTO_ICMPV6, _ICMP_FILTER, blocked)
        receiver.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)


def _source_option(source: Address) -> tuple[int, int, bytes]:
    if source.version == 4:
        return socket.IPPROTO_IP, _IP_PKTINFO, _PKTINFO4.pack(0, source.packed)
    return socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, _PKTINFO6.pack(source.packed, 0)


def _read_queued(receiver: socket.socket) -> Iterator[tuple[bytes, bytes, Any]]:
    """Yield the start of each queued packet, its ancillary data and its sender."""
    with suppress(OSError):  # nothing more, or an error because the link went down
        for _ in range(_MOST_READS):
            data, ancillary, _, source = receiver.recvmsg(192, 64)
            yield data, ancillary[0][2] if ancillary else b"", source


def _address_in(socket_address: Any) -> Address:
    return parse_address(socket_address[0].partition("%")[0])
