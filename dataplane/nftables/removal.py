"""Removing what the netlink backend left in the kernel."""

from functools import partial

from dataplane.addresses import SOCKET_FAMILY
from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.readback import table_exists
from dataplane.leftover import Leftover
from dataplane.nftables.ruleset import BACKEND_NAME, MASQUERADE_LABEL, SERVICE_LABEL, TABLE, TABLE_NAME
from dataplane.nftables.table import DELETION
from dataplane.policy import content as policy


def is_present(table: str = TABLE_NAME) -> bool:
    try:
        return table_exists(table)
    except OSError:  # the kernel has no nftables, or will not tell us
        return False


def policy_remnants() -> list[Leftover]:
    """Its labels can stay: whoever uses them next clears them first."""
    remnant = Leftover("nftables table", policy.TABLE, partial(run_nft, policy.DELETION))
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
