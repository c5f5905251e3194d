"""XDP on the lab's links, which are veths."""

import re

from control.lab.cluster import Lab
from control.lab.host import Host
from control.lab.topology import UPLINK


def prepare(lab: Lab, node: Host) -> None:
    """Make the node's port on the switch behave like a wire.

    A veth takes frames from its peer's XDP program only while it has GRO on, and XDP cannot finish
    the checksums that a veth leaves undone.
    """
    lab.topology.switch.run("ethtool", "-K", node.name, "gro", "on", "tx", "off")


def packets_sent(node: Host) -> int:
    """How many packets the node's XDP program has sent back out, by the driver's count."""
    return sum(map(int, re.findall(r"rx_queue_\d+_xdp_tx: (\d+)", node.run("ethtool", "-S", UPLINK))))
