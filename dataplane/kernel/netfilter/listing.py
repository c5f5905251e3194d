"""Lists the node's whole ruleset as text.

An old nft's `list ruleset` crashes if a new one has made any set.
"""

import re
import socket
from collections.abc import Callable, Iterator

from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import nfnetlink
from dataplane.kernel.nlmsg import Attributes, attributes, integer, text

_GET_TABLES, _GET_SETS = 0xA01, 0xA0A
_TABLE, _SET_USERDATA = 1, 13
# In a set's user data, which only nft reads: the descriptions of key and value, and their kind of expression.
_DESCRIPTIONS, _KIND, _CONSTANT = (3, 4), 0, 4
_FIRST_TO_DESCRIBE_CONSTANTS = (1, 1, 2)

_FAMILY_NAMES = {number: name for name, number in nfnetlink.TABLE_FAMILIES.items()}
_PLAIN_TABLE = re.compile(r"\w+ [\w./-]+", re.ASCII)  # nft takes its arguments for a script


def ruleset(nft: Callable[..., bytes]) -> bytes:
    """Lists each table, with a comment for one that is left out.

    `nft` runs the program and gives its output.
    """
    version = tuple(map(int, re.findall(rb"\d+", nft("--version"))[:3]))
    too_new = _tables_with_constants() if version < _FIRST_TO_DESCRIBE_CONSTANTS else set()
    sections = []
    for table, _ in _dump(_GET_TABLES):
        try:
            if table in too_new:
                raise DataplaneError("a newer nft has made its sets, and they would crash this one")
            if not _PLAIN_TABLE.fullmatch(table):
                raise DataplaneError("nft cannot be given its name")
            sections.append(nft("list", "table", *table.split()))
        except DataplaneError as error:
            sections.append(f"# table {table!a} is left out: {str(error)!a}\n".encode())
    return b"".join(sections)


def _tables_with_constants() -> set[str]:
    """Returns the tables that have a set described in the way that crashes an old nft."""
    return {
        table
        for table, each in _dump(_GET_SETS)
        for field in _DESCRIPTIONS
        if integer(_fields(_fields(each.get(_SET_USERDATA, b"")).get(field, b"")).get(_KIND)) == _CONSTANT
    }


def _dump(kind: int) -> Iterator[tuple[str, Attributes]]:
    for family, body in nfnetlink.dump(kind, socket.AF_UNSPEC):
        part = attributes(body)
        yield f"{_FAMILY_NAMES.get(family, family)} {text(part[_TABLE])}", part


def _fields(userdata: bytes) -> dict[int, bytes]:
    """Parses a set's user data. Each field is a byte of type, a byte of length, and the value."""
    fields = {}
    while len(userdata) >= 2:
        kind, end = userdata[0], 2 + userdata[1]
        fields[kind], userdata = userdata[2:end], userdata[end:]
    return fields
