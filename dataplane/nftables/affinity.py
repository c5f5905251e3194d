"""Reads and deletes the session affinities that packets have written into the table."""

import struct
from collections.abc import Iterable
from itertools import islice

from dataplane.addresses import Address
from dataplane.kernel.netfilter.readback import SetElement, elements_of, number_in
from dataplane.kernel.netfilter.sets import Elements, element_additions, element_changes, no_elements
from dataplane.kernel.netfilter.syntax import CLIENT_HASHES
from dataplane.kernel.tags import SERVICE_TABLE_NAME
from dataplane.limits import Limits
from dataplane.nftables.ruleset.names import FIRST_BACKEND_HASH, TABLE
from dataplane.state import Endpoint

_MAP = "affinity"


def current_elements(limits: Limits) -> Elements:
    """Returns the affinities with the time that each has left, for a new table, which may hold fewer."""
    elements = no_elements()
    for entry in islice(elements_of(_MAP, SERVICE_TABLE_NAME), limits.netlink_affinities):
        if entry.milliseconds_left:
            seconds, milliseconds = divmod(entry.milliseconds_left, 1000)
            elements[_MAP][f"{_key(entry)} timeout {seconds}s{milliseconds}ms"] = str(number_in(entry.value))
    return elements


def deletion_commands(clients: Iterable[Address]) -> str:
    """Returns the commands that end these clients' affinities."""
    hashes, elements = set(map(client_hash, clients)), no_elements()
    for entry in elements_of(_MAP, SERVICE_TABLE_NAME):
        if _client(entry) in hashes:
            elements[_MAP][_key(entry)] = str(number_in(entry.value))
    # Adding first, since deleting one that has just expired would fail the transaction.
    return element_additions(TABLE, elements) + element_changes(TABLE, elements, no_elements())


def _client(entry: SetElement) -> int:
    return number_in(entry.key[:4])


def _key(entry: SetElement) -> str:
    return f"{_client(entry)} . {number_in(entry.key)}"


_WORD = 0xFFFFFFFF
_MIX_ROTATIONS = (4, 6, 8, 16, 19, 4)
_FINAL_ROTATIONS = (14, 11, 25, 16, 4, 14, 24)


def backend_hash(backend: Endpoint) -> int:
    """Returns the number by which the rules know a backend in the affinity map."""
    hashed = _jhash(backend.address.packed + struct.pack("!H2x", backend.port))
    return FIRST_BACKEND_HASH + (hashed * FIRST_BACKEND_HASH >> 32)


def client_hash(client: Address) -> int:
    """Returns the number by which the rules know a client in the affinity map."""
    return _jhash(client.packed) * CLIENT_HASHES >> 32


def _jhash(data: bytes) -> int:
    """Computes the kernel's `jhash` with seed 0, as the rules do."""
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
