import pytest

from tests.harness.lab.shapes import shapes_named
from tests.harness.world import shared_world


@pytest.fixture(scope="package", params=["ebpf", "netlink"])
def backend(request, in_sandbox):
    return request.param


@pytest.fixture(scope="package")
def running_world(backend):
    """Both nodes have a second NIC, and n2 has the other backend."""
    backends = (backend, "netlink" if backend == "ebpf" else "ebpf")
    with shared_world(backends, shapes=shapes_named("second-nic")) as running:
        yield running
