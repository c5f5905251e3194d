"""The pcap format, in little-endian order and with microseconds."""

import struct
from collections.abc import Iterable, Iterator

SNAPSHOT_LENGTH = 262_144  # more than an offloaded packet, and the most that readers take

_MAGIC, _VERSION, _ETHERNET = 0xA1B2C3D4, (2, 4), 1
FILE_HEADER = struct.pack("<IHH8xII", _MAGIC, *_VERSION, SNAPSHOT_LENGTH, _ETHERNET)
PACKET_HEADER = struct.Struct("<4I")  # seconds, microseconds, bytes kept, bytes on the wire
# No packet has this length. In its place an agent's stream ends with the number of packets that it missed.
_END = 0xFFFFFFFF


def end_mark(missed: int) -> bytes:
    return PACKET_HEADER.pack(missed, 0, 0, _END)


class PacketReader:
    """Cuts an agent's stream into whole packets, so that a file is valid wherever it is stopped."""

    def __init__(self) -> None:
        self.count = 0
        self.missed: int | None = None  # until the stream has ended as it should

    def whole_packets(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        waiting = b""
        for chunk in chunks:
            waiting, end = waiting + chunk, 0
            while len(waiting) - end >= PACKET_HEADER.size:
                missed, _, kept, length = PACKET_HEADER.unpack_from(waiting, end)
                if length == _END:
                    self.missed = missed
                if length == _END or len(waiting) - end < PACKET_HEADER.size + kept:
                    break
                end += PACKET_HEADER.size + kept
                self.count += 1
            yield waiting[:end]
            waiting = waiting[end:]
