"""What an earlier agent may have left in the kernel, with either backend."""

from collections.abc import Set
from pathlib import Path

from pyroute2 import IPRoute

from dataplane.ebpf import removal as ebpf
from dataplane.ebpf import withdrawal
from dataplane.kernel import sysctl
from dataplane.kernel.netfilter.removal import nftables_table
from dataplane.leftover import Leftover
from dataplane.nftables import bridges
from dataplane.nftables import removal as nftables
from dataplane.nftables.ruleset.names import TABLE
from dataplane.state import FrontendKey


def ebpf_leftovers(iproute: IPRoute, bpffs_dir: Path) -> list[Leftover]:
    return [*ebpf.leftovers(iproute, bpffs_dir), *sysctl.leftovers("ebpf")]


def netlink_leftovers(*, policy: bool = True) -> list[Leftover]:
    """What the netlink backend left. Its sysctls come first, since the table is what makes them safe."""
    table = [Leftover("nftables table", TABLE, nftables.remove)] if nftables.is_present() else []
    return [
        *sysctl.leftovers("netlink"),
        *table,
        *nftables_table(bridges.TABLE_NAME),
        *(nftables.policy_leftovers() if policy else ()),
    ]


def withdraw_frontends(keys: Set[FrontendKey], bpffs_dir: Path) -> set[FrontendKey]:
    """Let new connections to these frontends pass untranslated. Returns those that were there."""
    return {*withdrawal.withdraw_frontends(keys, bpffs_dir), *nftables.withdraw_frontends(keys)}
