"""IP addresses of either family."""

import socket
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

SOCKET_FAMILY = {4: socket.AF_INET, 6: socket.AF_INET6}
DEFAULT_ROUTE = {4: "0.0.0.0/0", 6: "::/0"}
# Maps and flow records keep every address in 16 bytes: an IPv4 address follows this prefix (::ffff:0:0/96).
IPV4_MAPPED_PREFIX = bytes(10) + b"\xff\xff"
PREFIX_BY_SIZE = {4: IPV4_MAPPED_PREFIX, 16: b""}  # what brings a packed address of that size to 16 bytes
NO_ADDRESS = bytes(16)
SMALLEST_IPV6_MTU = 1280
LARGEST_MTU = 65000


def parse_address(text: str) -> Address:
    """Parse an address like `ip_address`, but several times faster, and unmap an IPv4-mapped one.

    The speed matters since a large cluster lists hundreds of thousands of endpoints.
    """
    try:
        if ":" not in text:
            return IPv4Address(socket.inet_pton(socket.AF_INET, text))
        address = IPv6Address(socket.inet_pton(socket.AF_INET6, text))
    except (OSError, ValueError):
        raise ValueError(f"{text!r} is not an IP address") from None
    return address.ipv4_mapped or address


def encode_address(address: Address | None) -> bytes:
    """Gives an address as the maps hold it: 16 bytes, with IPv4 mapped, and zeros for None."""
    if address is None:
        return NO_ADDRESS
    return IPV4_MAPPED_PREFIX + address.packed if address.version == 4 else address.packed


def decode_address(data: bytes) -> Address | None:
    address = IPv6Address(data)
    return address.ipv4_mapped or address if any(data) else None


def address_text(data: bytes) -> str:
    """Format an address of the maps. It is several times quicker than printing a decoded one."""
    if data.startswith(IPV4_MAPPED_PREFIX):
        return socket.inet_ntop(socket.AF_INET, data.removeprefix(IPV4_MAPPED_PREFIX))
    return socket.inet_ntop(socket.AF_INET6, data)


def host_network(address: Address) -> Network:
    """The network that holds only `address`."""
    number = int(address)  # given the address itself, they would print it and parse that
    return IPv4Network(number) if address.version == 4 else IPv6Network(number)


def gateway_of(pod_cidr: Network) -> Address:
    """The address that a node keeps for itself in its pod CIDR."""
    return pod_cidr.network_address + 1


def with_port(host: Address | str, port: int) -> str:
    """Format `host:port`, with an IPv6 address in brackets."""
    text = str(host)
    return f"[{text}]:{port}" if ":" in text else f"{text}:{port}"
