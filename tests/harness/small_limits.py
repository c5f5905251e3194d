"""Small limits, and what to look at when one is passed."""

from contextlib import contextmanager

from control.lab.traffic import eventually
from tests.harness.agents import PATIENCE, problem, status
from tests.harness.prometheus import samples, total
from tests.harness.steady import reached
from tests.harness.world import SERVICE_PORT

LIMITS = {
    "links": 3,
    "pods": 6,
    "networks": 24,
    "tunnel_peers": 4,
    "unmasqueraded": 24,
    "source_ranges": 8,
    "affinities": 2,
    "on_link_frontends": 2,
    "route_sources": 1,
    "netlink_affinities": 2,
    "traffic": 24,
    "denials": 2,
    "dns_servers": 1,
    "policy_entries": 40,
    "drop_record_rate": 5,
    "recent_records": 3,
    "cni_connections": 2,
    "manifest_bytes": 20_000,
}
FLAGS = [
    *("--max-flows=512", "--max-frontends=64", "--max-backends=64"),
    *(f"--limit={name}={value}" for name, value in LIMITS.items()),
]


def told(node, words):
    """The problem that holds `words`, which must be in the log too."""
    line = problem(node, words)
    eventually(lambda: line in node.agent_log())
    return line


def metric(node, name, **labels):
    return total(samples(node, name, **labels))


def check_full(node, name, flag, traffic=lambda: None):
    """Waits until the map is reported as full.

    The `traffic` that fills it is repeated, since the entries of an earlier test may go at any moment.
    """

    def check():
        traffic()
        assert metric(node, "map_entries", map=name) == metric(node, "map_capacity", map=name) > 0
        lines = [line for line in status(node)["problems"] if f"the BPF map {name} is full" in line]
        assert any(f"raise {flag}" in line and line in node.agent_log() for line in lines), lines
        return True

    eventually(check, PATIENCE)


def check_still_works(world):
    for family in world.families:
        for client in (world.client, world.n1):
            assert reached(client, world.fitting.ips[family], SERVICE_PORT).server == "remote"
        assert reached(world.remote, world.client.address(family)).source == world.remote.address(family)
        assert reached(world.client, world.internet[family]).source == world.n1.address(family)


@contextmanager
def applied(world, *manifests):
    world.lab.apply(*manifests)
    try:
        yield
    finally:
        world.lab.delete(*manifests)
