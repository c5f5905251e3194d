"""The traffic suite knows a cluster only by its packets and by dpctl, so every backend runs all of it."""

import pytest

from tests.harness.world import shared_world

# The backend of each node, then the agents' flags.
CLUSTERS = {
    "ebpf": (("ebpf",) * 3,),
    "netlink": (("netlink",) * 3,),
    # Most tests look at n1, and its peers show that both backends speak one wire format.
    "vxlan-from-ebpf": (("ebpf", "netlink", "ebpf"), "--routing=vxlan"),
    "vxlan-from-netlink": (("netlink", "ebpf", "netlink"), "--routing=vxlan"),
}


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=[pytest.mark.long] if "vxlan" in name else []) for name in CLUSTERS],
)
def running_world(request, in_sandbox):
    with shared_world(*CLUSTERS[request.param]) as world:
        world.tunnelled = "--routing=vxlan" in CLUSTERS[request.param]
        yield world
