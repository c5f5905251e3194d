"""The default limits sit above real clusters."""

import json

import pytest

from control.lab import objects
from tests.harness.agents import passes_once_quiet, paths, restart, status, wait_for_paths
from tests.harness.lab import crowd
from tests.harness.world import PORT, query

pytestmark = pytest.mark.long

SERVICES, ENDPOINTS = 2000, 50


def test_2000_services_of_50_endpoints_fit(world):
    items = []
    for number in range(SERVICES):
        high, low = divmod(number, 250)
        addresses = [f"10.{100 + high}.{low}.{index + 1}" for index in range(ENDPOINTS)]
        items += [
            objects.service(f"bulk-{number}", [f"10.97.{high}.{low + 1}"], [{"port": 80}]),
            objects.endpoint_slice(f"bulk-{number}", 4, addresses, [{"port": PORT}]),
        ]
    bulk = world.lab.manifests_dir / "bulk.json"
    world.n1.stop_agent()
    world.n2.stop_agent()
    try:
        bulk.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
        restart([world.n1])
        programmed = [entry for entry in query(world.n1, "services") if entry["name"].startswith("bulk-")]
        assert [len(entry["backends"]) for entry in programmed] == [ENDPOINTS] * SERVICES
        assert status(world.n1)["problems"] == []
        world.n1.stop_agent()
    finally:
        bulk.unlink()


def test_writing_1000_peers_takes_no_pass_over_the_node(world):
    """The kernel's news of 5,000 entries must not overflow, which would count as a disturbance."""
    before, known = passes_once_quiet(world.n1), paths(world.n1)
    bulk, draft = (world.lab.manifests_dir / name for name in ("peers.json", ".peers"))
    draft.write_text(json.dumps({"apiVersion": "v1", "kind": "List", "items": list(crowd.nodes(1000))}))
    draft.rename(bulk)
    try:
        wait_for_paths(world.n1, known | {f"far-{number}": {"vxlan"} for number in range(1000)})
        assert passes_once_quiet(world.n1) == before
    finally:
        bulk.unlink()
        wait_for_paths(world.n1, known)
