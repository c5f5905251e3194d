"""How much the maps hold."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    flows: int
    frontends: int
    backends: int

    def constants(self) -> dict[str, int]:
        """The capacities that bpf/lib/maps.h names."""
        return {
            "MAX_FLOWS": self.flows,
            "MAX_FLOW_KEYS": 2 * self.flows,
            "MAX_FRONTENDS": self.frontends,
            "MAX_BACKENDS": self.backends,
            "MAX_LINKS": 1024,
            "MAX_POD_ADDRESSES": 8192,
            "MAX_NETWORKS": 65536,
            "MAX_TUNNEL_PEERS": 16384,
            "MAX_UNMASQUERADED": 32768,
            "MAX_SOURCE_RANGES": 65536,
            "MAX_AFFINITIES": 32768,
            "MAX_FRAGMENTS": 4096,
            "MAX_TRAFFIC_COUNTERS": 32768,
            "RECORD_RING_BYTES": 2**21,
            "MAX_DNS_SERVERS": 64,
            "MAX_DNS_ANSWERS": 4096,
            "MAX_DNS_QUESTIONS": 2048,
            "MAX_DNS_HITS": 8192,
            "DNS_RING_BYTES": 2**19,
            "MAX_POLICY_SUBJECTS": 16384,
            "MAX_POLICY_ENTRIES": 2**22,  # a trie takes memory only for what it holds
            "MAX_DENYING_RULES": 8192,
            "MAX_DROP_REASONS": 64,
        }
