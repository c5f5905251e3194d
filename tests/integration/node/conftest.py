import pytest

from tests.harness.agents import is_running, restart
from tests.harness.prerequisites import require_kubernetes
from tests.harness.world import World


@pytest.fixture(scope="package", params=["ebpf", "netlink"])
def backend(request, in_sandbox):
    return request.param


@pytest.fixture(scope="package")
def running_world(backend):
    with World((backend,) * 2, "--routing=vxlan", "--log-level=debug") as world:
        yield world


@pytest.fixture
def world(running_world):
    """Two tunnelled nodes, shared. Afterwards they get their usual Nodes, flags and no Services again."""
    yield running_world
    running_world.withdraw_services()
    running_world.lab.apply(*(node.manifest() for node in running_world.nodes))
    altered = [
        node
        for node in running_world.nodes
        if not is_running(node) or node.agent.args[-1] != node.agent_args[-1] or "unshare" in node.agent.args
    ]
    restart(altered)
    running_world.settle()


@pytest.fixture(scope="session")
def kubernetes(in_sandbox):
    require_kubernetes("kube-proxy")
