"""Tells conntrack of the connections that a namespace had before anything tracked them.

Left to itself it would take whoever speaks next for the client, and the wrong rules would judge them.
"""

import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dataplane.addresses import IPV4_MAPPED_PREFIX
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.conntrack import FlowTuple

_CONNECTED, _LISTENING = "01", "0A"

_End = tuple[bytes, int]


def track_open_connections() -> None:
    """Creates an entry for each connected socket in this thread's namespace.

    A connected UDP socket counts as a client's.
    """
    for protocol, name in ((socket.IPPROTO_TCP, "tcp"), (socket.IPPROTO_UDP, "udp")):
        sockets = [*_sockets(name), *_sockets(f"{name}6")]
        served = {local[1] for state, local, _ in sockets if state == _LISTENING}
        connections = (
            (remote, local) if local[1] in served else (local, remote)
            for state, local, remote in sockets
            if state == _CONNECTED and local[0] != remote[0]
        )
        conntrack.create(protocol, (FlowTuple(c[0], s[0], c[1], s[1]) for c, s in connections))


def _sockets(name: str) -> Iterator[tuple[str, _End, _End]]:
    with suppress(FileNotFoundError):  # a kernel without IPv6
        for line in Path("/proc/thread-self/net", name).read_text().splitlines()[1:]:
            _, local, remote, state, _ = line.split(maxsplit=4)
            yield state, _end(local), _end(remote)


def _end(text: str) -> _End:
    """Parses an address and port of /proc/net, where an address is 32-bit numbers in host byte order."""
    address, _, port = text.partition(":")
    words = struct.iter_unpack("!I", bytes.fromhex(address))
    packed = b"".join(word.to_bytes(4, sys.byteorder) for (word,) in words)
    return packed.removeprefix(IPV4_MAPPED_PREFIX), int(port, 16)
