"""Conntrack timeouts of the flows that are reported."""

from dataplane.nftables.ruleset.names import CLOSED_SECONDS, HALF_CLOSED_SECONDS


def tcp_timeouts(idle_seconds: int) -> dict[str, int]:
    """Seconds by state, for the flows that are reported. The node's own keep the node's timeouts."""
    return {
        "established": idle_seconds,
        "close_wait": min(idle_seconds, HALF_CLOSED_SECONDS),
        "time_wait": CLOSED_SECONDS,
        "close": CLOSED_SECONDS,
    }
