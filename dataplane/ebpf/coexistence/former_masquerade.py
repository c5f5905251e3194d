"""The table by which release 0.1.0 masquerades on links without Ethernet headers.

Its open connections are conntrack's, and end with the table. So it stays until a reboot, but takes no
new ones.
"""

from contextlib import suppress

from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.readback import table_is_present
from dataplane.kernel.netfilter.removal import nftables_table
from dataplane.leftover import Leftover

_TABLE_NAME = "dataplane_masquerade"
_TABLE = f"inet {_TABLE_NAME}"


def retire() -> None:
    """Empties the table's sets, so that it masquerades no new connection."""
    if table_is_present(_TABLE_NAME):
        with suppress(DataplaneError):  # it then goes on masquerading, which does no harm
            run_nft(f"add table {_TABLE}\nflush set {_TABLE} local_pods4\nflush set {_TABLE} local_pods6\n")


def leftovers() -> list[Leftover]:
    return nftables_table(_TABLE_NAME)
