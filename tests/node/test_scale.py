"""The default limits sit above real clusters."""

import json

from control.lab import objects
from tests.node.agents import restart, status
from tests.traffic.world import PORT, query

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
