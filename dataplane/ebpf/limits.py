"""How much the maps hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dataplane.kernel.conntrack_size import kube_proxy_connections
from dataplane.limits import DNS_REPLY_RATE, DROP_RECORD_RATE, ICMP_ERROR_RATE


class Size(NamedTuple):
    """`constant` is its name in bpf/lib/maps.h."""

    constant: str
    default: int
    least: int = 1
    most: int = 2**24


# By the name that `--limit` takes, which is the map's.
SIZES = {
    "links": Size("MAX_LINKS", 1024, least=2),
    "route_sources": Size("MAX_ROUTE_SOURCES", 16384),
    "pods": Size("MAX_POD_ADDRESSES", 8192),
    "networks": Size("MAX_NETWORKS", 65536, least=16),
    "tunnel_peers": Size("MAX_TUNNEL_PEERS", 16384),
    "unmasqueraded": Size("MAX_UNMASQUERADED", 32768),
    "source_ranges": Size("MAX_SOURCE_RANGES", 65536),
    "untracked": Size("MAX_UNTRACKED", 4096),
    "affinities": Size("MAX_AFFINITIES", 16384),
    "fragments": Size("MAX_FRAGMENTS", 4096),
    "traffic": Size("MAX_TRAFFIC_COUNTERS", 32768, least=4),
    "denials": Size("MAX_DENYING_RULES", 8192),
    "dns_servers": Size("MAX_DNS_SERVERS", 64),
    "dns_answers": Size("MAX_DNS_ANSWERS", 16384, least=4),
    "dns_questions": Size("MAX_DNS_QUESTIONS", 2048),
    "dns_hits": Size("MAX_DNS_HITS", 8192),
    "policy_entries": Size("MAX_POLICY_ENTRIES", 2**22, most=2**28),  # of each of three tries
    "records_bytes": Size("RECORD_RING_BYTES", 2**21, least=2**16, most=2**30),
    "dns_replies_bytes": Size("DNS_RING_BYTES", 2**19, least=2**16, most=2**30),
}
RINGS = {"records": SIZES["records_bytes"].constant, "dns_replies": SIZES["dns_replies_bytes"].constant}

_OWN_FLAGS = {
    "FLOW_ARRAY_SLOTS": "--max-flows",
    "MAX_EXTRA_FLOWS": "--max-flows",
    "MAX_FRONTENDS": "--max-frontends",
    "MAX_BACKENDS": "--max-backends",
}
FLAGS = _OWN_FLAGS | {size.constant: f"--limit {name}" for name, size in SIZES.items()}
"""What sets each constant."""
FLAGS["MAX_POLICY_SUBJECTS"] = FLAGS["MAX_POD_ADDRESSES"]

# A new edition of policy must always fit beside the one in force, and beside what that has yet to delete.
# Only what is in use takes memory.
SPARE_FACTORS = {"MAX_POLICY_SUBJECTS": 2, "MAX_POLICY_ENTRIES": 4}

_MOST_ARRAY_SLOTS = 110_000


def default_flows() -> int:
    """The extra slots alone hold as many masqueraded connections as kube-proxy would on this machine."""
    return _MOST_ARRAY_SLOTS + 2 * kube_proxy_connections()


def extra_slots_for(flows: int) -> int:
    """More numbers than flows, so that a random one is often free until the last has been taken."""
    return flows + flows // 8 + 1


@dataclass(frozen=True)
class Limits:
    flows: int
    frontends: int
    backends: int
    others: Mapping[str, int] = field(default_factory=dict)

    def constants(self) -> dict[str, int]:
        """What the C sources leave to be defined."""
        sizes = {size.constant: self.others.get(name, size.default) for name, size in SIZES.items()}
        sizes["MAX_POLICY_SUBJECTS"] = sizes["MAX_POD_ADDRESSES"]
        in_array = min(self.flows // 2, _MOST_ARRAY_SLOTS)
        extra = self.flows - in_array
        return {
            "FLOW_ARRAY_SLOTS": in_array,
            "MAX_FLOW_KEYS": 2 * in_array,
            "MAX_EXTRA_FLOWS": extra,
            "MAX_EXTRA_KEYS": 2 * extra,
            "EXTRA_SLOTS": extra_slots_for(extra),
            "MAX_FRONTENDS": self.frontends,
            "MAX_BACKENDS": self.backends,
            "MAX_DROP_REASONS": 64,
            "DROP_RECORDS_PER_SECOND": DROP_RECORD_RATE.value,  # on each CPU
            "ERRORS_PER_SECOND": ICMP_ERROR_RATE.value,  # on each CPU
            "DNS_REPLIES_PER_SECOND": DNS_REPLY_RATE.value,  # for each pod
            **{name: size * SPARE_FACTORS.get(name, 1) for name, size in sizes.items()},
        }
