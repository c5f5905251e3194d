"""The 32-bit names under which affinity remembers clients and backends.

The rules make them with nft's `jhash`, so this computes the kernel's Jenkins hash of the same bytes.
"""

import struct

from dataplane.addresses import Address
from dataplane.kernel.netfilter.syntax import CLIENT_HASHES
from dataplane.nftables.ruleset import FIRST_TOKEN
from dataplane.state import Endpoint

_WORD = 0xFFFFFFFF
_MIX_ROTATIONS = (4, 6, 8, 16, 19, 4)
_FINAL_ROTATIONS = (14, 11, 25, 16, 4, 14, 24)


def token_of(backend: Endpoint) -> int:
    hashed = _jhash(backend.address.packed + struct.pack("!H2x", backend.port))
    return FIRST_TOKEN + (hashed * FIRST_TOKEN >> 32)


def hash_of(client: Address) -> int:
    return _jhash(client.packed) * CLIENT_HASHES >> 32


def _jhash(data: bytes) -> int:
    a = b = c = 0xDEADBEEF + len(data)
    blocks = list(struct.iter_unpack("<3I", data + bytes(-len(data) % 12)))
    for number, (x, y, z) in enumerate(blocks, 1):
        a, b, c = (a + x) & _WORD, (b + y) & _WORD, (c + z) & _WORD
        for bits in _MIX_ROTATIONS if number < len(blocks) else ():
            a, b, c = b, (c + b) & _WORD, ((a - c) & _WORD) ^ _rotate(c, bits)
    for bits in _FINAL_ROTATIONS:
        a, b, c = b, ((c ^ b) - _rotate(b, bits)) & _WORD, a
    return b


def _rotate(word: int, bits: int) -> int:
    return (word << bits | word >> (32 - bits)) & _WORD
