"""Packets that were dropped only because they overtook the address that their pod had just been given.

The table copies them to the agent, which sends them from the pod once more when it has written the address.
They then pass every rule as the first time, so that costs milliseconds in place of a retransmission.
"""

import socket
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import NamedTuple

from cachetools import TTLCache

from dataplane.addresses import SOCKET_FAMILY
from dataplane.kernel import netns
from dataplane.kernel.netfilter import nflog
from dataplane.node.probing.packets import with_checksum

_CHECKSUM_OFFSETS = {socket.IPPROTO_TCP: 16, socket.IPPROTO_UDP: 6}
_MOST_OF_A_POD, _REMEMBERED, _REMEMBERED_SECONDS = 256, 4096, 1


class EarlyPacket(NamedTuple):
    """An IP packet, and its destination in a flow record's form."""

    server: bytes
    data: bytes


class EarlyPackets:
    """A bounded queue for each pod's link. It takes no lock."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[EarlyPacket]] = defaultdict(list)
        self._sent: TTLCache[bytes, None] = TTLCache(_REMEMBERED, _REMEMBERED_SECONDS)

    def hold(self, link: str, packet: EarlyPacket) -> None:
        """One that we have sent is not held again, so that it cannot go round."""
        if _identity(packet) not in self._sent and len(self._waiting[link]) < _MOST_OF_A_POD:
            self._waiting[link].append(packet)

    def take(self, is_due: Callable[[str, bytes], bool]) -> dict[str, list[EarlyPacket]]:
        """By link, the packets whose server `is_due`."""
        waiting, self._waiting = self._waiting, defaultdict(list)
        due: dict[str, list[EarlyPacket]] = defaultdict(list)
        for link, packets in waiting.items():
            for packet in packets:
                (due if is_due(link, packet.server) else self._waiting)[link].append(packet)
        self._sent.update(dict.fromkeys(_identity(each) for packets in due.values() for each in packets))
        return due


def send_again(namespace: Path, packets: list[EarlyPacket]) -> None:
    """One that fails, as for its size, is left to its sender."""
    with suppress(OSError), netns.entered(namespace):
        for packet in packets:
            source, destination, protocol, _, transport = nflog.split(packet.data)
            data, server = packet.data, ip_address(destination)
            if offset := _CHECKSUM_OFFSETS.get(protocol):  # the pod has left that to its link
                blank = transport[:offset] + bytes(2) + transport[offset + 2 :]
                data = data[: -len(transport)] + with_checksum(
                    ip_address(source), server, protocol, blank, offset
                )
            with (
                suppress(OSError),
                socket.socket(SOCKET_FAMILY[server.version], socket.SOCK_RAW, socket.IPPROTO_RAW) as raw,
            ):
                raw.sendto(data, socket.MSG_DONTWAIT, (str(server), 0))


def _identity(packet: EarlyPacket) -> bytes:
    _, _, protocol, _, transport = nflog.split(packet.data)
    offset = _CHECKSUM_OFFSETS.get(protocol, len(transport))
    return packet.server + hash(transport[:offset] + transport[offset + 2 :]).to_bytes(8, "big", signed=True)
