from types import SimpleNamespace

import pytest

from tests.harness.lab import binaries
from tests.harness.policy.world import PolicyWorld
from tests.harness.prerequisites import require
from tests.harness.world import BACKENDS


@pytest.fixture(scope="package")
def policy_world(in_sandbox):
    require(binaries.find("coredns"), "CoreDNS")
    with PolicyWorld() as world:
        yield world


@pytest.fixture
def world(policy_world):
    yield policy_world
    policy_world.reset()


@pytest.fixture(params=BACKENDS)
def here(request, world):
    """The node of one backend and its pods, and of the other node a pod in the same namespace."""
    node = world.nodes[world.backends.index(request.param)]
    (peer,) = set(world.nodes) - {node}
    pod, neighbour, stranger = (each for each in world.pods if each.node is node)
    remote = next(each for each in world.pods if each.node is peer)
    return SimpleNamespace(
        node=node, pod=pod, neighbour=neighbour, stranger=stranger, peer=peer, remote=remote
    )
