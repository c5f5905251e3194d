"""Copies of the DNS replies to pods with domain names, and of those pods' denied packets, through nflog."""

import socket
import struct
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from dataplane.addresses import PREFIX_BY_SIZE, Address
from dataplane.kernel.netfilter import nflog
from dataplane.kernel.netfilter.sets import quoted_link, text_of
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.kernel.nlmsg import text
from dataplane.limits import Limits
from dataplane.policy.names.early_packets import EarlyPacket
from dataplane.policy.names.reassembly import Piece
from dataplane.policy.spec import TableSpec

LOG_GROUP = 25714
LONGEST_MESSAGE = 1 << 17
# The rules that lead to the chains of `tap_spec`: from a base chain, and from that of a denial.
COPY_REPLIES = "oifname @learning_links jump check_dns_reply"
COPY_DENIED = "ct state new,untracked iifname @learning_links jump copy_denied"

_TCP = struct.Struct("!2xHI4xBB")  # the client's port, sequence number, header length, flags
_SYN = 2
_DENIED = "denied"


class Denied(NamedTuple):
    """A pod's packet that policy has dropped. `port` is the server's, if the protocol has ports."""

    protocol: int
    port: int
    packet: EarlyPacket


def tap_spec(links: Iterable[str], servers: Collection[Address], limits: Limits) -> TableSpec:
    """The sets and chains that log those packets. Each pod has a rate of its own."""
    spec = TableSpec()
    spec.objects["set", "learning_links"] = "typeof iifname;"
    spec.elements["learning_links"] = dict.fromkeys(map(quoted_link, links), "")
    checks = []
    for version, ip, _ in FAMILIES:
        spec.objects["set", name := f"name_servers{version}"] = f"typeof {ip} saddr;"
        spec.elements[name] = {text_of(each): "" for each in servers if each.version == version}
        checks += [
            *(
                f"ct direction reply meta l4proto {each} ct original proto-dst 53 "
                f"ct original {ip} daddr @{name} goto copy_dns_reply"
                for each in ("udp", "tcp")
            ),
            # Conntrack leaves out a cache on the node, such as node-local-dns. It has no input link.
            f"ct state untracked meta iif 0 th sport 53 {ip} saddr @{name} goto copy_dns_reply",
        ]
    spec.chains["check_dns_reply"] = tuple(checks)
    for kind, link in (("dns_reply", "oifname"), (_DENIED, "iifname")):
        spec.objects["set", f"{kind}_rates"] = (
            "typeof iifname; flags dynamic, timeout; timeout 1m; size 65535;"
        )
        spec.chains[f"copy_{kind}"] = (
            f"add @{kind}_rates {{ {link} limit rate over {limits.dns_reply_rate} kbytes/second }} return",
            f'log prefix "{kind}" group {LOG_GROUP} queue-threshold 1',
        )
    return spec


def read_logged(messages: Iterable[bytes]) -> Iterator[tuple[bytes, Piece | Denied]]:
    """Each logged packet's pod, by its address in a flow record's form, and what the packet is."""
    for parts in map(nflog.parts_of, messages):
        source, destination, protocol, _, transport = nflog.split(packet := parts.get(nflog.PAYLOAD, b""))
        prefix = PREFIX_BY_SIZE[len(source)]
        if text(parts.get(nflog.PREFIX)) == _DENIED:
            port = int.from_bytes(transport[2:4], "big")
            yield prefix + source, Denied(protocol, port, EarlyPacket(prefix + destination, packet))
        elif protocol == socket.IPPROTO_UDP:  # conntrack has put its fragments together
            yield prefix + destination, Piece(hash(transport), 0, transport, 0, protocol)
        elif protocol == socket.IPPROTO_TCP and len(transport) >= _TCP.size:
            port, sequence, words, flags = _TCP.unpack_from(transport)
            yield (
                prefix + destination,
                Piece(0, sequence, transport[4 * (words >> 4) :], port, protocol, bool(flags & _SYN)),
            )
