import pytest

from tests.traffic.conftest import shared_world, world  # noqa: F401


@pytest.fixture(scope="package", params=["ebpf", "netlink"])
def backend(request, in_sandbox):
    return request.param


@pytest.fixture(scope="package")
def running_world(backend):
    """Both nodes have a second NIC, and n2 has the other backend."""
    backends = (backend, "netlink" if backend == "ebpf" else "ebpf")
    with shared_world(backends, shapes=["second-nic"]) as running:
        yield running
