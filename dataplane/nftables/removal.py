"""Removing what the netlink backend left in the kernel."""

from functools import partial

from dataplane.addresses import SOCKET_FAMILY
from dataplane.errors import DataplaneError
from dataplane.nftables import conntrack
from dataplane.nftables.command import run_nft
from dataplane.nftables.policy import content as policy
from dataplane.nftables.readback import table_exists
from dataplane.nftables.ruleset import BACKEND_NAME, MASQUERADE_LABEL, SERVICE_LABEL, TABLE, TABLE_NAME
from dataplane.nftables.table import DELETION
from dataplane.node import sysctl
from dataplane.remnant import Remnant


def is_present(table: str = TABLE_NAME) -> bool:
    try:
        return table_exists(table)
    except OSError:  # the kernel has no nftables, or will not tell us
        return False


def policy_remnants() -> list[Remnant]:
    """Its labels can stay: whoever uses them next clears them first."""
    remnant = Remnant("nftables table", policy.TABLE, partial(run_nft, policy.DELETION))
    return [remnant] if is_present(policy.TABLE_NAME) else []


def remove() -> None:
    """The sysctls come back from the ledger, which must be open. Without a table, nft is not needed."""
    try:
        for loan in sysctl.remnants(BACKEND_NAME):  # first: the last release's route_localnet needs the table
            loan.remove()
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
