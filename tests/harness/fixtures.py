"""The fixtures that tests in any folder may take. A folder's conftest.py adds its own, or overrides these."""

import logging

import pytest

from control.lab import sandbox
from dataplane.limits import Limits
from dataplane.problems import Problems
from tests.harness.prerequisites import require
from tests.harness.releases import unpack_last_release
from tests.harness.world import BACKENDS


@pytest.fixture(scope="session")
def in_sandbox():
    """Requires the sandbox. Every test that touches the kernel's network must depend on this."""
    require(sandbox.is_inside(), "root, to make namespaces")


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def family(request):
    return request.param


@pytest.fixture(params=["tcp", "udp"])
def protocol(request):
    return request.param


@pytest.fixture(params=BACKENDS)
def backend(request, in_sandbox):
    """The name of each backend, for tests that build a cluster of their own."""
    return request.param


@pytest.fixture
def limits():
    """The defaults. A test that needs others parametrizes this name."""
    return Limits()


@pytest.fixture
def problems():
    return Problems(logging.getLogger(__name__))


@pytest.fixture
def world(running_world):
    """The folder's `running_world`, lent to one test, which must leave its nodes as they were."""
    yield running_world
    running_world.withdraw_services()


@pytest.fixture(params=["node-port", "external-ip", "balancer"])
def frontend(request, world, family):
    """A function from a Service to its address and port of each kind that leads from outside to n1."""

    def address_and_port(service):
        if request.param == "node-port":
            return world.n1.address(family), service.node_port
        return (service.external_ips if request.param == "external-ip" else service.balancer_ips)[family], 80

    return address_and_port


@pytest.fixture(scope="module")
def last_release(tmp_path_factory):
    """The last release's source tree, with its CNI plugin built."""
    return unpack_last_release(tmp_path_factory.mktemp("release"))
