"""Writes a whole table of the inet family over whatever it holds, under traffic.

A transaction is not atomic for a packet that is in the table at that moment. The packet goes on with the old
rules, to which a deleted map is already empty, and it may miss both a deleted base chain and its successor.
So maps and base chains are emptied and filled again, and only the rest is made anew.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.syntax import deletion_of

_PLAIN_NAME = re.compile(r"\w+", re.ASCII)
_BASE_CHAIN = re.compile(r"\bchain (\w+) \{\s*type ")
# A dynamic map has a size, which older kernels cannot change.
_STATIC_MAP = re.compile(r"\bmap (\w+) \{(?![^}]*\bdynamic\b)")


def rewrite(name: str, declarations: str, commands: str = "") -> None:
    """Makes the table hold `declarations` and what `commands` add, in one transaction.

    Its counters and timeout objects stay, unless only deleting the table works.
    """
    table, script = f"inet {name}", declarations + commands
    for clearing in _clearings(name, declarations) if readback.table_is_present(name) else ():
        with suppress(DataplaneError):
            run_nft(clearing + script)
            return
    run_nft(deletion_of(table) + script)


def _clearings(name: str, declarations: str) -> Iterator[str]:
    """Yields commands that empty the table: first those that keep its maps and base chains, then others."""
    table, chains, sets = f"inet {name}", readback.chain_names(name), readback.set_names(name)
    if not (chains and all(map(_PLAIN_NAME.fullmatch, chains + sets))):
        return
    maps = [each for each in _STATIC_MAP.findall(declarations) if each in sets]
    base_chains = [each for each in _BASE_CHAIN.findall(declarations) if each in chains]
    # Another version may have declared them otherwise, and then they must go too.
    for kept_maps, kept_chains in ((maps, base_chains), ([], [])):
        yield "".join(
            [
                f"add table {table}\nflush table {table}\n",
                # Older kernels hold on to a chain until the elements that jump to it are deleted themselves.
                *(f"flush map {table} {each}\n" for each in maps),
                *(f"add chain {table} {each} {{ policy accept; }}\n" for each in kept_chains),
                *(f"delete set {table} {each}\n" for each in sets if each not in kept_maps),
                *(f"delete chain {table} {each}\n" for each in chains if each not in kept_chains),
            ]
        )
