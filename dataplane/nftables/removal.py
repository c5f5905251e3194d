"""Removes what the netlink backend left in the kernel."""

from collections.abc import Iterator, Set

from dataplane.addresses import SOCKET_FAMILY
from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.readback import table_is_present
from dataplane.kernel.netfilter.removal import nftables_table
from dataplane.kernel.tags import SERVICE_TABLE_NAME
from dataplane.leftover import Leftover
from dataplane.nftables import dump
from dataplane.nftables.ruleset.names import BACKEND_NAME, MASQUERADE_LABEL, SERVICE_LABEL, TABLE
from dataplane.nftables.table import DELETION
from dataplane.policy import spec as policy_spec
from dataplane.state import FrontendKey


def is_present() -> bool:
    return table_is_present(SERVICE_TABLE_NAME)


def policy_leftovers() -> list[Leftover]:
    """Returns the node's policy table, if there is one.

    Its conntrack labels can stay, since whoever uses them next clears them first.
    """
    return nftables_table(policy_spec.TABLE_NAME)


def remove() -> None:
    """Restores the sysctls, deletes the Service table, and ends the flows that it translated.

    The sysctl ledger must be open. If there is no table, nft is not needed.
    """
    try:
        # The sysctls go first: the last release set route_localnet, which is safe only with the table.
        for override in sysctl.leftovers(BACKEND_NAME):
            override.remove()
        if not is_present():
            return
        run_nft(DELETION)
        conntrack.delete(
            flow
            for version in SOCKET_FAMILY
            for flow in conntrack.all_flows(version)
            if flow.has_label(SERVICE_LABEL, MASQUERADE_LABEL)
        )
    except OSError as error:
        raise DataplaneError(f"cannot remove the table {TABLE} and its flows: {error}") from error


def withdraw_frontends(keys: Set[FrontendKey]) -> Iterator[FrontendKey]:
    """Take these frontends out of the table of any release, and yield those that were there.

    Deleting from `sizes` is enough, since every rule begins with a lookup in it.
    """
    for key in keys & dump.frontends().keys() if is_present() else ():
        address, port, protocol = key
        element = f"sizes{address.version} {{ {address} . {protocol.value} . {port} }}"
        # With `add table`, `run_nft` supplies what it needs and an earlier release's table lacks.
        run_nft(f"add table {TABLE}\ndelete element {TABLE} {element}\n")
        yield key
