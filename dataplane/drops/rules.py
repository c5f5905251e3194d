"""The rules that count each drop, and log it once for its connection.

`counters` and `log` read the results.
"""

from itertools import product

from dataplane.kernel.netfilter.syntax import CLIENT_HASHES, FAMILIES, PROTOCOLS
from dataplane.limits import Limits

LOG_GROUP = 25712
RATE_LIMITED = "rate_limited"  # the counter of drops that were not logged
DROP_MEMORY_SECONDS, _REMEMBERED_DROPS = 10, 16_384
# Words in a logged packet's prefix: it shows the destination before translation; it is the server's packet.
DIALLED, REPLY = "dialled", "reply"

LOG = f"group {LOG_GROUP} snaplen 256 queue-threshold 1"
LOGGED_SET = (
    f"typeof numgen inc mod 1; flags dynamic, timeout; timeout {DROP_MEMORY_SECONDS}s; "
    f"size {_REMEMBERED_DROPS};"
)

# By the first word of their chains: the outcome that is logged, and what becomes of the packet.
_ENDINGS = {
    "dropped": ("dropped", "drop"),
    "rejected": ("rejected", "goto refuse"),
    # Rejecting a local datagram fails its send with EPERM. Port 0 is always closed.
    "redirected": ("rejected", "meta l4proto udp redirect to :0"),
}
# Each makes a chain such as `dropped_no_flow`. A reason must be one of `observation.DROP_REASONS`.
_REASONS = {
    "dropped": (
        "spoofed_source",
        "tunnel_stranger",
        "source_range",
        "no_local_endpoint",
        "no_flow",
        "flow_table_full",
    ),
    "rejected": ("no_flow", "no_endpoint"),
    "redirected": ("no_endpoint",),
}


def drop_chains(limits: Limits) -> str:
    """Declares a counter for each reason, and the chains that the Service table's rules go to for a drop."""
    counters = sorted({RATE_LIMITED, *(reason for reasons in _REASONS.values() for reason in reasons)})
    parts = [f"counter {name} {{ }}\n" for name in counters]
    for kind, (outcome, ending) in _ENDINGS.items():
        parts.append("\n".join([f"chain sift_{kind} {{", *log_filter_rules(ending, limits), "}\n"]))
        parts += [
            f"""
    chain {kind}_{reason} {{
        counter name {reason} jump sift_{kind}
        log prefix "{outcome} {reason}" {LOG}
        {ending}
    }}
"""
            for reason in _REASONS[kind]
        ]
    return "".join(parts)


def log_filter_rules(
    ending: str, limits: Limits, by_connection: bool = False, variant: int = 0
) -> tuple[str, ...]:
    """Returns rules that apply `ending` to a packet that is not to be logged, and let the others return.

    A packet is not logged if its connection was logged lately, or if drops come too fast. A client that tries
    again from the same port is still the same connection.

    `by_connection` takes the packets of both directions for the same, where conntrack knows them.
    A connection is logged once for each `variant`.
    """
    key_fields = {"": ("", "th sport . th dport")}
    if by_connection:
        tracked = {"": ("ct original ", "ct original proto-src . ct original proto-dst")}
        key_fields = {**tracked, "ct state invalid,untracked ": key_fields[""]}
    rules = []
    for family, (state, (source, ports)) in product(FAMILIES, key_fields.items()):
        guard = f"{state}meta nfproto ipv{family.version}"
        ends = f"{source}{family.ip} saddr . {source}{family.ip} daddr"
        for match, fields, seed in (
            *(
                (f"{guard} meta l4proto {each}", f"{ends} . {ports}", n)
                for n, each in enumerate(PROTOCOLS, 1)
            ),
            (f"{guard} meta l4proto != {{ tcp, udp, sctp }}", ends, 0),
        ):
            connection = f"jhash {fields} mod {CLIENT_HASHES} seed {4 * variant + seed}"
            rules += [f"{match} {connection} @logged {ending}", f"{match} add @logged {{ {connection} }}"]
    rate = f"{limits.drop_record_rate}/second burst {limits.drop_record_rate} packets"
    return (*rules, f"limit rate over {rate} counter name {RATE_LIMITED} {ending}")


def denial_name(rule_id: int) -> str:
    """Returns the name of the chain that a policy rule's denied packets go to, and of its counter."""
    return f"denied_{rule_id}"


def rule_id_in(name: str) -> int:
    """Returns the rule id in a `denial_name`, or 0 for any other name."""
    word, _, number = name.partition("_")
    return int(number) if word == "denied" and number.isdecimal() else 0
