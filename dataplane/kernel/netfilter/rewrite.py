"""Writes a whole table of the inet family over whatever it holds, under traffic.

A transaction is not atomic for a packet that is in the table at that moment. The packet goes on with the old
rules, to which a deleted map is already empty, and it may miss both a deleted base chain and its successor.
So maps and base chains are emptied and filled again, and only the rest is made anew.
"""

import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress

from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.syntax import deletion_of

_PLAIN_NAME = re.compile(r"\w+", re.ASCII)
_BASE_CHAIN = re.compile(r"\bchain (\w+) \{\s*type ")
# A dynamic map has a size, which older kernels cannot change.
_STATIC_MAP = re.compile(r"\bmap (\w+) \{((?![^}]*\bdynamic\b)[^}]*)")


def rewrite(name: str, declarations: str, commands: str = "") -> None:
    """Makes the table hold `declarations` and what `commands` add, in one transaction.

    Its counters and timeout objects stay, unless only deleting the table works.
    """
    table, maps = f"inet {name}", dict(_STATIC_MAP.findall(declarations))
    # An empty chain's name says how the maps were declared. The kernel overlooks some differences.
    marker = f"maps_{zlib.crc32(repr(maps).encode()):08x}"
    script = declarations + (f"add chain {table} {marker}\n" if maps else "") + commands
    for clearing in _clearings(name, _BASE_CHAIN.findall(declarations), maps, marker):
        with suppress(DataplaneError):
            run_nft(clearing + script)
            return
    run_nft(deletion_of(table) + script)


def _clearings(name: str, base_chains: Collection[str], maps: Collection[str], marker: str) -> Iterator[str]:
    """Yields commands that empty the table: first those that keep its maps and base chains, then others."""
    if not readback.table_is_present(name):
        return
    table, chains, sets = f"inet {name}", readback.chain_names(name), readback.set_names(name)
    if not (chains and all(map(_PLAIN_NAME.fullmatch, chains + sets))):
        return
    # Another version may have attached a base chain elsewhere, and then that must go too.
    for kept_maps, kept_chains in ((maps if marker in chains else (), base_chains), ((), ())):
        yield "".join(
            [
                f"add table {table}\nflush table {table}\n",
                # Older kernels hold on to a chain until the elements that jump to it are deleted themselves.
                *(f"flush map {table} {each}\n" for each in sets if each in maps),
                *(
                    f"add chain {table} {each} {{ policy accept; }}\n"
                    for each in chains
                    if each in kept_chains
                ),
                *(f"delete set {table} {each}\n" for each in sets if each not in kept_maps),
                *(f"delete chain {table} {each}\n" for each in chains if each not in kept_chains),
            ]
        )
