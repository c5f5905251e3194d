"""The frames in which `dpctl relay` sends answers: a length, and that many compressed bytes."""

import struct
import zlib
from collections.abc import Callable, Iterator

_LENGTH = struct.Struct("!I")
_QUICKEST = 1  # which makes JSON a tenth as long already

END_OF_ANSWER = _LENGTH.pack(0)


def frame(chunk: bytes) -> bytes:
    compressed = zlib.compress(chunk, _QUICKEST)
    return _LENGTH.pack(len(compressed)) + compressed


def chunks_of_answer(read_exactly: Callable[[int], bytes]) -> Iterator[bytes]:
    """Read the frames of one answer. Raises zlib.error if they are no frames."""
    while length := _LENGTH.unpack(read_exactly(_LENGTH.size))[0]:
        yield zlib.decompress(read_exactly(length))
