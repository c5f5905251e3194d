"""The constants that size the BPF maps, worked out from the limits."""

from dataplane.kernel.conntrack_size import kube_proxy_connections
from dataplane.layout import MAPS, PIN_SUFFIX
from dataplane.limits import LIMIT_RANGES, Limits

# For each limit that sizes a map, its constant in bpf/lib/maps.h.
CONSTANT_OF = {
    "links": "MAX_LINKS",
    "route_sources": "MAX_ROUTE_SOURCES",
    "pods": "MAX_POD_ADDRESSES",
    "networks": "MAX_NETWORKS",
    "tunnel_peers": "MAX_TUNNEL_PEERS",
    "unmasqueraded": "MAX_UNMASQUERADED",
    "source_ranges": "MAX_SOURCE_RANGES",
    "untracked": "MAX_UNTRACKED",
    "affinities": "MAX_AFFINITIES",
    "fragments": "MAX_FRAGMENTS",
    "traffic": "MAX_TRAFFIC_COUNTERS",
    "edges": "MAX_EDGES",
    "denials": "MAX_DENYING_RULES",
    "dns_servers": "MAX_DNS_SERVERS",
    "dns_answers": "MAX_DNS_ANSWERS",
    "dns_questions": "MAX_DNS_QUESTIONS",
    "dns_hits": "MAX_DNS_HITS",
    "learned": "MAX_LEARNED_BUCKETS",
    "policy_entries": "MAX_POLICY_ENTRIES",
    "records_bytes": "RECORD_RING_BYTES",
    "dns_replies_bytes": "DNS_RING_BYTES",
}
RINGS = {
    "records": CONSTANT_OF["records_bytes"],
    "dns_replies": CONSTANT_OF["dns_replies_bytes"],
    "dns_pieces": CONSTANT_OF["dns_replies_bytes"],
}
PINS = {name: spec.pin for name, spec in MAPS.items()} | {name: name + PIN_SUFFIX for name in RINGS}
"""The name of each map's and each ring's pin."""

FLAGS = {
    "FLOW_ARRAY_SLOTS": "--max-flows",
    "MAX_EXTRA_FLOWS": "--max-flows",
    "MAX_FRONTENDS": "--max-frontends",
    "MAX_BACKENDS": "--max-backends",
    "MAX_POLICY_SUBJECTS": "--limit pods",
    **{constant: f"--limit {name}" for name, constant in CONSTANT_OF.items()},
}
"""The flag that sets each constant."""

# A new version of policy must always fit beside the one in force, and beside what that has yet to delete.
# The edges have two generations. Only what is in use takes memory.
SPARE_FACTORS = {"MAX_POLICY_SUBJECTS": 2, "MAX_POLICY_ENTRIES": 4, "MAX_EDGES": 2}

SMALLEST_MAPS = Limits(2, 1, 1, **{name: LIMIT_RANGES[name].least for name in CONSTANT_OF})

_MOST_ARRAY_SLOTS = 110_000


def default_flows() -> int:
    """The default of --max-flows: the extra slots alone hold as many connections as kube-proxy would here."""
    return _MOST_ARRAY_SLOTS + 2 * kube_proxy_connections()


def extra_slots_for(flows: int) -> int:
    """How many slot numbers the extra flows choose from. With some to spare, a random one is often free."""
    return flows + flows // 8 + 1


def constants_for(limits: Limits) -> dict[str, int]:
    """The values of the constants that the C sources leave undefined."""
    sizes = {constant: getattr(limits, name) for name, constant in CONSTANT_OF.items()}
    sizes["MAX_POLICY_SUBJECTS"] = limits.pods
    flows = limits.flows or default_flows()
    in_array = min(flows // 2, _MOST_ARRAY_SLOTS)
    extra = flows - in_array
    return {
        "FLOW_ARRAY_SLOTS": in_array,
        "MAX_FLOW_KEYS": 2 * in_array,
        "MAX_EXTRA_FLOWS": extra,
        "MAX_EXTRA_KEYS": 2 * extra,
        "EXTRA_SLOTS": extra_slots_for(extra),
        "MAX_FRONTENDS": limits.frontends,
        "MAX_BACKENDS": limits.backends,
        "MAX_DROP_REASONS": 64,
        "DROP_RECORDS_PER_SECOND": limits.drop_record_rate,  # on each CPU
        "ERRORS_PER_SECOND": limits.icmp_error_rate,  # on each CPU
        "DNS_REPLIES_PER_SECOND": limits.dns_reply_rate,  # for each pod
        **{name: size * SPARE_FACTORS.get(name, 1) for name, size in sizes.items()},
    }
