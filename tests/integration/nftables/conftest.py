"""The backend without an agent, in a namespace where the node is both client and server."""

from ipaddress import ip_address, ip_network
from types import SimpleNamespace

import pytest
from pyroute2 import IPRoute

from control.lab.host import Host
from control.lab.traffic import EchoServer, eventually
from dataplane.kernel import sysctl
from dataplane.kernel.netfilter import rewrite
from dataplane.nftables import table
from dataplane.nftables.backend import NetlinkBackend
from dataplane.observation import RECORD
from dataplane.policy.primary import node_table
from dataplane.state import LocalNode
from tests.harness.flow_records import decoded
from tests.harness.nftables.hosts import FAR, POD, local_node, plug, uplink
from tests.harness.nftables.values import NODE_ADDRESSES, POD_CIDRS, PORT, SERVERS, pod_port


@pytest.fixture
def node(in_sandbox, tmp_path, monkeypatch):
    """The test runs inside it."""
    monkeypatch.setattr(sysctl, "_file", None)
    monkeypatch.setattr(sysctl, "_overrides", {})
    host = Host("node", tmp_path / "netns")
    addresses = [*NODE_ADDRESSES.values(), *SERVERS[4].values(), *SERVERS[6].values()]
    host.ip(["link add eth0 up type veth peer name wire", "link set wire up"])
    host.ip(f"address add {address} dev eth0 {'nodad' if ':' in address else ''}" for address in addresses)
    host.ip(
        f"route add {network} dev eth0 src {NODE_ADDRESSES[family]}"
        for family, network in {4: "0.0.0.0/0", 6: "::/0"}.items()
    )
    with host.entered():
        yield host
    host.destroy()


@pytest.fixture
def start(node, problems, limits, tmp_path):
    """Makes a backend as a starting agent does, short of activating it."""
    with IPRoute() as iproute:

        def start(frontends=None, on_damage=None):
            backend = NetlinkBackend(iproute, problems, limits, 3600, tmp_path, on_damage)
            addresses = frozenset(map(ip_address, NODE_ADDRESSES.values()))
            backend.set_node(LocalNode(tuple(map(ip_network, POD_CIDRS)), addresses, (), None, frozenset()))
            backend.update_frontends(frontends or {})
            return backend

        yield start


@pytest.fixture
def backend(start):
    backend = start()
    backend.activate()
    return backend


@pytest.fixture
def hosts(node, start, tmp_path):
    pod, far = Host("pod", tmp_path / "pod"), Host("far", tmp_path / "far")
    node.set_sysctls({"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1"})
    plug(node, pod, "dpv0", POD.values())
    plug(node, far, "up0", FAR.values())
    batches, backends = [], []

    def restart(frontends=None, *uplinks):
        if backends:
            backends[-1].observer.stop()
        backends.append(backend := start(frontends))
        backend.observer.start(batches.append)
        backend.set_node(local_node(*uplinks or [uplink("up0", *NODE_ADDRESSES.values())]))
        backend.add_pod(pod_port("dpv0", *POD.values()))
        backend.activate()
        return backend

    def records(count):
        """Those since the last call, once there are that many."""
        eventually(lambda: backends[-1].observer.collect() or sum(map(len, batches)) >= count * RECORD.size)
        return decoded(b"".join(batches.pop(0) for _ in range(len(batches))))

    with EchoServer(far, PORT), EchoServer(pod, PORT):
        yield SimpleNamespace(pod=pod, far=far, restart=restart, records=records, batches=batches)
    backends[-1].observer.stop()
    pod.destroy()
    far.destroy()


@pytest.fixture
def scripts(monkeypatch):
    """Each transaction that is committed from now on."""
    seen, run_nft = [], table.run_nft

    def record(script, check_only=False):
        seen.extend([] if check_only else [script])
        run_nft(script, check_only=check_only)

    for module in (table, rewrite, node_table):
        monkeypatch.setattr(module, "run_nft", record)
    return seen
