"""Copies of the DNS servers' replies to the pods that have rules with domain names, through nflog."""

import socket
import struct
from collections.abc import Collection, Iterable, Iterator

from dataplane.addresses import PREFIX_BY_SIZE, Address
from dataplane.kernel.netfilter import nflog
from dataplane.kernel.netfilter.sets import quoted_link, text_of
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.limits import Limits
from dataplane.policy.names.reassembly import Piece
from dataplane.policy.spec import TableSpec

LOG_GROUP = 25714
LONGEST_MESSAGE = 1 << 17
COPY_REPLIES = "meta l4proto { tcp, udp } th sport 53 oifname @learning_links jump check_dns_reply"
"""The rule that a base chain needs for `tap_spec`."""

_TCP = struct.Struct("!2xHI4xBB")  # the client's port, sequence number, header length, flags
_SYN = 2


def tap_spec(links: Iterable[str], servers: Collection[Address], limits: Limits) -> TableSpec:
    """The sets and chains that log those replies. Each pod has a rate of its own."""
    spec = TableSpec()
    spec.objects["set", "learning_links"] = "typeof iifname;"
    spec.objects["set", "reply_rates"] = "typeof iifname; flags dynamic, timeout; timeout 1m; size 65535;"
    spec.elements["learning_links"] = dict.fromkeys(map(quoted_link, links), "")
    checks = []
    for version, ip, _ in FAMILIES:
        spec.objects["set", name := f"name_servers{version}"] = f"typeof {ip} saddr;"
        spec.elements[name] = {text_of(each): "" for each in servers if each.version == version}
        checks += [
            f"ct direction reply ct original {ip} daddr @{name} goto copy_dns_reply",
            # Conntrack leaves out a cache on the node, such as node-local-dns. It has no input link.
            f"ct state untracked meta iif 0 {ip} saddr @{name} goto copy_dns_reply",
        ]
    spec.chains["check_dns_reply"] = tuple(checks)
    spec.chains["copy_dns_reply"] = (
        f"add @reply_rates {{ oifname limit rate over {limits.dns_reply_rate} kbytes/second }} return",
        f"log group {LOG_GROUP} queue-threshold 1",
    )
    return spec


def pieces_in(messages: Iterable[bytes]) -> Iterator[tuple[bytes, Piece]]:
    """Each logged packet's pod, by its address in a flow record's form, and what the packet carries."""
    for message in messages:
        _, pod, protocol, _, transport = nflog.split(nflog.parts_of(message).get(nflog.PAYLOAD, b""))
        if protocol == socket.IPPROTO_UDP:  # conntrack has put its fragments together
            yield PREFIX_BY_SIZE[len(pod)] + pod, Piece(hash(transport), 0, transport, 0, protocol)
        elif protocol == socket.IPPROTO_TCP and len(transport) >= _TCP.size:
            port, sequence, words, flags = _TCP.unpack_from(transport)
            piece = Piece(0, sequence, transport[4 * (words >> 4) :], port, protocol, bool(flags & _SYN))
            yield PREFIX_BY_SIZE[len(pod)] + pod, piece
