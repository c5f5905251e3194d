"""The rules that the node's table and a pod's have in common. No I/O."""

from dataplane.policy.content import Content

INGRESS, EGRESS = SIDES = ("ingress", "egress")
AUDITED_LABELS = {INGRESS: 116, EGRESS: 117}  # on a connection whose denial has been counted
POLICY_DENIED, STRAY = "policy_denied", "no_flow"  # reasons of drops, and their counters
PORT_PROTOCOLS = "{ tcp, udp, sctp }"

SCREEN = "jump screen"
"""Accepts errors about known connections, and ends what the rules would misjudge."""


def screening(stray: str) -> Content:
    rules = (
        "ct state related meta l4proto { icmp, icmpv6 } accept",
        f"meta l4proto {PORT_PROTOCOLS} return",
        # Conntrack looks behind IPv6's authentication header, and nftables does not. Such a packet would
        # miss every rule with ports, and then stand for its whole connection.
        f"ct protocol {PORT_PROTOCOLS} {stray}",
    )
    return Content(chains={"screen": rules})


def once_under_audit(side: str) -> tuple[str, ...]:
    """How a denial's chain begins under audit."""
    return f"ct label {AUDITED_LABELS[side]} return", f"ct label set {AUDITED_LABELS[side]}"
