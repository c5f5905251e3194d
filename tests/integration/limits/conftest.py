import pytest

from tests.harness.agents import wait_until_healthy
from tests.harness.small_limits import FLAGS, check_still_works
from tests.harness.world import World


@pytest.fixture(scope="package")
def limited_world(in_sandbox):
    with World(("ebpf", "netlink"), "--routing=vxlan", *FLAGS) as world:
        world.fitting = world.service(world.remote, type="NodePort", externalIPs=[])
        world._published.clear()  # so that it outlasts each test
        yield world


@pytest.fixture
def world(limited_world):
    """A node of each backend, with little room for anything. Each test must see it recover."""
    yield limited_world
    limited_world.withdraw_services()
    for node in limited_world.nodes:
        wait_until_healthy(node)
    check_still_works(limited_world)
