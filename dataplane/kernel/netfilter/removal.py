"""Finding a table that the agent has left in nftables."""

from functools import partial

from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.readback import table_is_present
from dataplane.kernel.netfilter.syntax import deletion_of
from dataplane.leftover import Leftover


def nftables_table(name: str) -> list[Leftover]:
    """The `inet` table of this name as a leftover, if it is there."""
    table = f"inet {name}"
    removal = partial(run_nft, deletion_of(table))
    return [Leftover("nftables table", table, removal)] if table_is_present(name) else []
