import pytest

from tests.harness.plugin import Plugin
from tests.harness.world import shared_world

# The backend of each node, then the agents' flags. Clients are mostly on n1, and servers on n2 and n3.
CLUSTERS = {
    "from-ebpf": (("ebpf", "netlink", "ebpf"),),
    "from-netlink-by-vxlan": (("netlink", "ebpf", "netlink"), "--routing=vxlan"),
}


@pytest.fixture(
    scope="package",
    params=[pytest.param(name, marks=[pytest.mark.long] if "vxlan" in name else []) for name in CLUSTERS],
)
def running_world(request, in_sandbox):
    with shared_world(*CLUSTERS[request.param]) as world:
        yield world


@pytest.fixture(scope="package")
def plugin(running_world):
    return Plugin.on(running_world.nodes)
