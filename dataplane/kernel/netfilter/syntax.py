"""Pieces of nft's language that all of our tables use.

A set's key or value of a single field is declared with `typeof`, and no rule has an anonymous map. Otherwise
nft 1.1.2 and later describe the set in a way that crashes every older nft on the node.
"""

from typing import NamedTuple

CLIENT_HASHES = (1 << 32) - 1  # the modulus of `jhash` for clients and connections: the largest there is

# nft knows the size of `ct original proto-dst` only after a match on a single protocol.
PROTOCOLS = ("tcp", "udp", "sctp")
PORT_PROTOCOLS = "{ tcp, udp, sctp }"
HAS_PORTS = f"meta l4proto {PORT_PROTOCOLS}"


class IpFamily(NamedTuple):
    """The words in which the rules of the two families differ."""

    version: int
    ip: str
    address: str

    @property
    def frontend_type(self) -> str:
        return f"{self.address} . inet_proto . inet_service"

    @property
    def frontend(self) -> str:
        return f"{self.ip} daddr . meta l4proto . th dport"

    @property
    def dialled(self) -> str:
        """The frontend of a packet that is translated already."""
        return f"ct original {self.ip} daddr . meta l4proto . ct original proto-dst"

    @property
    def affinity_key(self) -> str:
        """The client, hashed since nft 1.0.6 cannot write a key of over 16 bytes, and the affinity's id."""
        return f"jhash ct original {self.ip} saddr mod {CLIENT_HASHES} seed 0 . meta priority"


FAMILIES = (IpFamily(4, "ip", "ipv4_addr"), IpFamily(6, "ip6", "ipv6_addr"))


def deletion_of(table: str) -> str:
    """Returns the commands that delete a table. They add it first, so that it may be missing."""
    return f"add table {table}\ndelete table {table}\n"
