import pytest

from tests.harness.world import World


@pytest.fixture(scope="package")
def world(in_sandbox):
    """A node of each backend."""
    limits = "--limit=request_seconds=3,http_connections=32,cni_connections=32,dpctl_connections=32"
    with World(("ebpf", "netlink"), limits) as running:
        yield running
