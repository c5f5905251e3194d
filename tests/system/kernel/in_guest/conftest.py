"""One lab for all of these tests, since an emulated agent takes a minute to start.

Its pods have netkit pairs. The tests of encryption cover veths on this kernel.
"""

from contextlib import ExitStack
from typing import NamedTuple

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.node import Node
from control.lab.pod import Pod
from control.lab.traffic import EchoServer
from tests.harness.vm.guest import READY_SECONDS, leave_flow_table
from tests.harness.vm.values import PORT

BACKENDS = ("ebpf", "netlink")


class GuestSite(NamedTuple):
    """A node with two pods, and a Service that leads to `server`."""

    backend: str
    node: Node
    client: Pod
    server: Pod
    cluster_ips: dict[int, str]
    node_port: int


@pytest.fixture(scope="session")
def lab(in_sandbox):
    with Lab(nodes=2, agents=False) as lab:
        for node, backend in zip(lab.nodes, BACKENDS, strict=True):
            node.agent_args += [f"--backend={backend}", "--pod-link=netkit"]
        leave_flow_table(lab.nodes[0])
        lab.start_agents(READY_SECONDS)
        yield lab


@pytest.fixture(scope="session")
def sites(lab):
    with ExitStack() as servers:
        servers.enter_context(EchoServer(lab.outside, PORT))
        sites = []
        for node, backend in zip(lab.nodes, BACKENDS, strict=True):
            name, number = f"server-{backend}", node.number
            client, server = (
                lab.add_pod(node, pod, labels={"app": pod}) for pod in (f"client-{backend}", name)
            )
            ips = {4: f"10.96.0.{number}0", 6: f"fd00:10:96::{number}0"}
            ports = objects.tcp_and_udp(80, targetPort=PORT, nodePort=30080 + number)
            lab.apply(
                objects.service(name, list(ips.values()), ports, type="NodePort", selector=server.labels)
            )
            servers.enter_context(EchoServer(server, PORT))
            sites.append(GuestSite(backend, node, client, server, ips, 30080 + number))
        yield sites


@pytest.fixture(params=BACKENDS)
def here(request, sites):
    """The site whose backend is under test."""
    return next(site for site in sites if site.backend == request.param)


@pytest.fixture
def there(here, sites):
    return next(site for site in sites if site is not here)
