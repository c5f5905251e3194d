"""Taking the Services over from kube-proxy."""

from contextlib import ExitStack

import pytest

from control.lab.traffic import Connection, eventually
from tests.harness.load_balancer import HEALTHZ_PORT, checked_service, get
from tests.harness.probes import outcome
from tests.harness.services.worlds import Stage, in_stages
from tests.harness.world import query

pytestmark = pytest.mark.long


def ways_to(world, service, clients):
    for family in world.families:
        frontends = [
            (service.ips[family], 80),
            (service.balancer_ips[family], 80),
            (world.n1.address(family), service.node_port),
        ]
        yield from ((client, *frontend) for client in clients for frontend in frontends)


def waiting_ports(node):
    return "\n".join(line for line in query(node, "status")["problems"] if "Address already in use" in line)


def check_that_all_follow(world, services, clients):
    ways = [way for service in services for way in ways_to(world, service, clients)]
    assert {way: server for way in ways if (server := outcome(*way, timeout=2)) != "third"} == {}


@in_stages(Stage.NO_SERVICES)
def test_the_agent_takes_over(world):
    """docs/guide/services.md gives the exception on eBPF."""
    everyone = [world.client, world.n1, world.outside]
    immune_to_stale_refusals = [world.client, world.outside] if world.backend == "ebpf" else everyone
    moved, filled = world.service(world.remote), world.service()
    checked, health_port = checked_service(world, world.client)

    with ExitStack() as stack:
        connections = [stack.enter_context(Connection(*way)) for way in ways_to(world, moved, everyone)]
        before = [connection.ask() for connection in connections]
        world.move_to(Stage.BOTH)
        assert [connection.ask() for connection in connections] == before
        assert f":{HEALTHZ_PORT}" in waiting_ports(world.n1) and checked.name in waiting_ports(world.n1)
        assert world.n1.is_ready()

        world.move_to(Stage.RULES_LEFT)
        assert [connection.ask() for connection in connections] == before
        eventually(lambda: not waiting_ports(world.n1))
        for address in world.n1.addresses.values():
            assert [get(world.outside, address, port)[0] for port in (health_port, HEALTHZ_PORT)] == [
                200,
                200,
            ]

    for service in (moved, filled):
        world.set_endpoints(service, world.third)
    check_that_all_follow(world, [moved], everyone)
    check_that_all_follow(world, [filled], immune_to_stale_refusals)
    world.move_to(Stage.AGENT_ALONE)
    eventually(lambda: "shield" not in world.n1.run("nft", "list tables"))
    check_that_all_follow(world, [moved, filled], everyone)
