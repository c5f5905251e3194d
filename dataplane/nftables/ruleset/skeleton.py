"""Assembles the Service table from its parts."""

from dataplane.drops.rules import drop_chains
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.limits import Limits
from dataplane.nftables.ruleset import hooks, masquerade, services, sets, timeouts
from dataplane.nftables.ruleset.names import (
    EVERYONE,
    HELD_PORT_SECONDS,
    MASQUERADE_LABEL,
    OUTSIDERS,
    TABLE,
)


def skeleton(tcp_timeouts: dict[str, int], limits: Limits) -> str:
    """Returns the table with all of its rules, and with empty sets."""
    usual_timeouts, set_timeouts = timeouts.timeout_object(tcp_timeouts)
    port_holding_timeouts, hold_port = timeouts.timeout_object(
        tcp_timeouts and {**tcp_timeouts, "time_wait": HELD_PORT_SECONDS}
    )
    parts = [
        usual_timeouts,
        port_holding_timeouts,
        sets.shared_sets(limits),
        *map(sets.family_sets, FAMILIES),
        hooks.base_chains(limits),
        hooks.loopback_chains(),
        timeouts.timeout_chains(set_timeouts, hold_port),
        drop_chains(limits),
    ]
    for family in FAMILIES:
        parts += [
            services.frontend_chains(family),
            masquerade.decision_chains(family, set_timeouts),
            masquerade.source_chains(family, MASQUERADE_LABEL),
            hooks.check_chains(family),
        ]
        parts += [services.backend_choice_chains(family, clients) for clients in (EVERYONE, OUTSIDERS)]
    return f"table {TABLE} {{{''.join(parts)}}}\n"
