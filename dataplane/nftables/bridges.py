"""Lets Service traffic leave by the bridge that it came in on.

With `bridge-nf-call-*` on, a bridge runs prerouting by itself. If that gives a packet a destination on
the same bridge, it is bridged and not routed, and no frame goes back out by its own port. So one rule hides
the new destination from the bridge, and another puts it back when the packet reaches the IP stack.
"""

from contextlib import suppress

from dataplane.kernel import sysctl
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.removal import nftables_table
from dataplane.kernel.netfilter.syntax import FAMILIES, IpFamily, deletion_of
from dataplane.kernel.netfilter.table_monitor import TableMonitor
from dataplane.nftables.ruleset.names import SERVICE_LABEL
from dataplane.state import LocalNode, Uplink

TABLE_NAME = "dataplane_bridges"
TABLE = f"inet {TABLE_NAME}"

# br_netfilter has a hook at this priority that skips all later ones for a packet that it has seen.
# Ours still runs, since of two hooks with one priority the newer is first.
_FIRST_PRIORITY = -(2**31)


class BridgeTable:
    """The table `inet dataplane_bridges`. It exists only while an uplink is a bridge that calls netfilter."""

    def __init__(self, monitor: TableMonitor) -> None:
        self._monitor = monitor
        self._written: str | None = None

    def maintain(self, node: LocalNode) -> None:
        bridges = [link for link in node.uplinks if link.is_bridge]
        family_bridges = [
            (family, link) for family in FAMILIES if bridges and _calls_netfilter(family) for link in bridges
        ]
        script = _table(family_bridges) if family_bridges else ""
        if script and (script != self._written or not self._monitor.is_intact(TABLE_NAME)):
            with self._monitor.replacing(TABLE_NAME):
                run_nft(deletion_of(TABLE) + script)  # not `rewrite`, since our hook must be the newer
        elif script != self._written:
            self._monitor.forget(TABLE_NAME)
            for leftover in nftables_table(TABLE_NAME):
                leftover.remove()
        self._written = script


def _calls_netfilter(family: IpFamily) -> bool:
    with suppress(FileNotFoundError):  # br_netfilter is not loaded
        return sysctl.read(f"bridge/bridge-nf-call-{family.ip}tables") == "1"
    return False


def _table(family_bridges: list[tuple[IpFamily, Uplink]]) -> str:
    hiding, restoring = [], []
    for (version, ip, _), link in family_bridges:
        arriving = f"iif {link.ifindex} meta nfproto ipv{version}"
        for direction, opposite in (("original", "reply"), ("reply", "original")):
            ours = f"{arriving} ct label {SERVICE_LABEL} ct direction {direction}"
            hide = f"{ip} daddr set ct {direction} {ip} daddr"
            leaves_by_same_bridge = f"ether daddr {link.mac} fib daddr . mark oif {link.ifindex}"
            hiding.append(f"{ours} {leaves_by_same_bridge} {hide}\n")
            # The Service table has a rule of its own for a client at 127.0.0.1.
            routable = "ct original ip saddr != 127.0.0.0/8" if version == 4 else ""
            restoring.append(f"{ours} {routable} {ip} daddr set ct {opposite} {ip} saddr\n")
    return f"""table {TABLE} {{
    chain hide_destination {{
        type filter hook prerouting priority 1000
        {"".join(hiding)}
    }}
    chain restore_destination {{
        type filter hook prerouting priority {_FIRST_PRIORITY}
        {"".join(restoring)}
    }}
}}
"""
