"""What each backend leaves in the kernel."""

from pathlib import Path

from pyroute2 import IPRoute

from dataplane.ebpf import removal as ebpf
from dataplane.kernel import sysctl
from dataplane.leftover import Leftover
from dataplane.nftables import bridges
from dataplane.nftables import removal as nftables
from dataplane.nftables.ruleset import TABLE


def ebpf_remnants(netlink: IPRoute, bpffs_dir: Path) -> list[Leftover]:
    return [*ebpf.remnants(netlink, bpffs_dir), *sysctl.remnants("ebpf")]


def netlink_remnants(*, policy: bool = True) -> list[Leftover]:
    """Its sysctls go first, since the table is what makes them safe."""
    table = [Leftover("nftables table", TABLE, nftables.remove)] if nftables.is_present() else []
    return [
        *sysctl.remnants("netlink"),
        *table,
        *bridges.remnants(),
        *(nftables.policy_remnants() if policy else ()),
    ]
