from contextlib import closing

import pytest
from pyroute2 import IPRoute
from scapy.layers.inet import TCP, UDP

from control.lab.host import Host
from control.lab.topology import Topology
from dataplane.ebpf.backend import EbpfBackend
from dataplane.ebpf.load.loader import load
from dataplane.limits import Limits
from tests.harness.bpf.rig import ADDRESSES, LIMITS, Rig, wire
from tests.harness.bpf.senders import Conversation


@pytest.fixture(scope="session")
def loaded(in_sandbox):
    with closing(Topology()) as topology:
        node = Host("node", topology.namespace_for("node"))
        wire(node)
        root = topology.directory / "pins"
        datapath = load(root, LIMITS)
        datapath.load_unit("xdp.c")
        datapath.load_unpinned("trace.c")
        yield node, root, datapath


@pytest.fixture
def rig(loaded, problems):
    node, root, datapath = loaded
    with node.entered(), IPRoute() as iproute:
        yield Rig(root, datapath, EbpfBackend(datapath, iproute, problems, Limits(), tcp_idle_timeout=86400))


@pytest.fixture
def start(loaded, problems, request):
    """Loads the programs with the given limits, each time over the last, and apart from those of `rig`."""
    node, shared_root, _ = loaded
    root = shared_root.with_name(request.node.name)

    def start(limits):
        datapath = load(root, limits)
        return Rig(root, datapath, EbpfBackend(datapath, iproute, problems, Limits(), tcp_idle_timeout=86400))

    with node.entered(), IPRoute() as iproute:
        yield start


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def a(request):
    """The addresses of one family."""
    return ADDRESSES[request.param]


@pytest.fixture(params=[TCP, UDP], ids=["tcp", "udp"])
def transport(request):
    """scapy's TCP is a SYN unless told otherwise."""
    return request.param


@pytest.fixture
def talk(rig, a):
    rig.serve(a.service, 80, (a.remote, 8080))
    return Conversation(rig, a)
