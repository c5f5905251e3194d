"""What each backend leaves in the kernel."""

from pathlib import Path

from pyroute2 import IPRoute

from dataplane.ebpf import removal as ebpf
from dataplane.kernel import sysctl
from dataplane.leftover import Leftover
from dataplane.nftables import bridges
from dataplane.nftables import removal as nftables
from dataplane.nftables.ruleset.names import TABLE


def ebpf_leftovers(netlink: IPRoute, bpffs_dir: Path) -> list[Leftover]:
    return [*ebpf.leftovers(netlink, bpffs_dir), *sysctl.leftovers("ebpf")]


def netlink_leftovers(*, policy: bool = True) -> list[Leftover]:
    """Its sysctls go first, since the table is what makes them safe."""
    table = [Leftover("nftables table", TABLE, nftables.remove)] if nftables.is_present() else []
    return [
        *sysctl.leftovers("netlink"),
        *table,
        *bridges.leftovers(),
        *(nftables.policy_leftovers() if policy else ()),
    ]
