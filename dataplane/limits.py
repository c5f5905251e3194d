"""Every capacity of the agent, as one immutable value. docs/reference/limits.md explains each."""

from dataclasses import dataclass, field, fields
from typing import NamedTuple


class LimitRange(NamedTuple):
    """The default of a limit, and the values that `--limit` accepts for it."""

    default: int
    least: int
    most: int
    is_power_of_two: bool


def _limit(default: int, least: int = 1, most: int = 2**24, *, is_power_of_two: bool = False) -> int:
    return field(default=default, metadata={"range": LimitRange(default, least, most, is_power_of_two)})


@dataclass(frozen=True)
class Limits:
    """The limits of one agent. It is made from the flags, and given to each part that has a limit."""

    # These have flags of their own, such as --max-flows. Without `flows`, the machine's size decides.
    flows: int | None = None
    frontends: int = 131_072
    backends: int = 220_000

    # The sizes of BPF maps, by the map's name.
    links: int = _limit(1024, least=2)
    route_sources: int = _limit(16_384)
    pods: int = _limit(8192)
    networks: int = _limit(65_536, least=16)
    tunnel_peers: int = _limit(16_384)
    unmasqueraded: int = _limit(32_768)
    source_ranges: int = _limit(65_536)
    untracked: int = _limit(4096)
    affinities: int = _limit(16_384)
    fragments: int = _limit(4096)
    traffic: int = _limit(32_768, least=4)
    edges: int = _limit(32_768, least=64)  # also of the netlink backend
    denials: int = _limit(8192)
    dns_servers: int = _limit(64)
    dns_answers: int = _limit(16_384, least=4)
    dns_questions: int = _limit(2048)
    dns_hits: int = _limit(8192)
    learned: int = _limit(131_072)
    policy_entries: int = _limit(2**22, most=2**28)  # of each of three tries
    records_bytes: int = _limit(2**21, least=2**16, most=2**30, is_power_of_two=True)
    dns_replies_bytes: int = _limit(2**19, least=2**16, most=2**30, is_power_of_two=True)

    # The agent's sockets.
    cni_connections: int = _limit(512)
    dpctl_connections: int = _limit(64)
    http_connections: int = _limit(128)
    request_bytes: int = _limit(2**14, least=1024)
    request_seconds: int = _limit(10, most=3600)

    # Manifest files.
    manifest_bytes: int = _limit(64 << 20, most=2**32)
    manifest_aliases: int = _limit(1_000_000, most=2**32)

    # The node's network.
    freed_addresses: int = _limit(1024)
    on_link_frontends: int = _limit(1024)
    icmp_error_rate: int = _limit(1000)

    # The netlink backend.
    netlink_affinities: int = _limit(131_072)
    netlink_learned: int = _limit(8192, least=8)
    netlink_counted_flows: int = _limit(65_536)
    netlink_events_bytes: int = _limit(32 << 20, least=4096, most=2**30)

    # Flow records.
    recent_records: int = _limit(10_000)
    waiting_records: int = _limit(150_000)
    drop_record_rate: int = _limit(500)
    secondary_denial_records: int = _limit(256)
    former_names: int = _limit(8192)
    graph_edges: int = _limit(8192, least=16)

    # Learning from DNS replies.
    dns_reply_rate: int = _limit(500)
    netlink_dns_reply_rate: int = _limit(2000)
    dns_pod_cpu_percent: int = _limit(3, most=100)
    dns_cpu_percent: int = _limit(15, most=100)
    dns_clients: int = _limit(512)
    dns_client_addresses: int = _limit(256)
    dns_cached_addresses: int = _limit(16_384)
    dns_address_names: int = _limit(16)

    def flag(self, name: str) -> str:
        """The flag that gives this limit its present value, for a message that says what to raise."""
        return f"--limit {name}={getattr(self, name)}"


LIMIT_RANGES: dict[str, LimitRange] = {
    each.name: each.metadata["range"] for each in fields(Limits) if each.metadata
}
"""The limits that `--limit` sets, by name."""
