"""The conntrack timeouts of pods' and Services' TCP flows, and the rules that apply them."""

from dataplane.nftables.ruleset.names import (
    CLOSED_SECONDS,
    FLOWS_BEGUN,
    HALF_CLOSED_SECONDS,
    SERVICE_LABEL,
)


def tcp_timeouts(idle_seconds: int) -> dict[str, int]:
    """Returns the seconds by TCP state for pods' and Services' flows. Others keep the node's timeouts."""
    return {
        "established": idle_seconds,
        "close_wait": min(idle_seconds, HALF_CLOSED_SECONDS),
        "time_wait": CLOSED_SECONDS,
        "close": CLOSED_SECONDS,
    }


def timeout_object(seconds_by_state: dict[str, int]) -> tuple[str, str]:
    """Returns a `ct timeout` declaration, and the statements that count a new flow and apply it.

    Without timeouts there is no declaration, and the statements only count.
    """
    count = f"counter name {FLOWS_BEGUN}"
    if not seconds_by_state:
        return "", count
    # The object cannot be changed, so other timeouts need another name.
    name = "_".join(["tcp", *map(str, seconds_by_state.values())])
    timeouts = ", ".join(f"{state}: {seconds}" for state, seconds in seconds_by_state.items())
    declaration = f"\nct timeout {name} {{ protocol tcp; l3proto ip; policy = {{ {timeouts} }}; }}\n"
    return declaration, f'{count} ct timeout set "{name}"'


def timeout_chains(set_timeouts: str, hold_port: str) -> str:
    """Declares the chains that give a new flow its timeouts, with the statements of `timeout_object`.

    They run after everyone's translation, since a flow gets its timeouts only once. A masqueraded flow gets
    `hold_port`. Flows that end at the node get theirs in the chain `entering`.
    """
    return f"""
    chain check_leaving {{
        type filter hook postrouting priority 200
        ct status ! confirmed goto leaving_first
    }}
    chain leaving_first {{
        ct direction reply accept
        ct label {SERVICE_LABEL} goto set_timeouts
        ip daddr @local_pods4 oif != lo goto set_timeouts
        ip6 daddr @local_pods6 oif != lo goto set_timeouts
        iif != 0 ct original ip saddr @local_pods4 goto set_timeouts
        iif != 0 ct original ip6 saddr @local_pods6 goto set_timeouts
    }}
    chain set_timeouts {{
        iif != 0 ct status snat {hold_port} accept
        {set_timeouts}
    }}
"""
