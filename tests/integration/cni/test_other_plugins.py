"""With the reference plugins: chained after ours through cnitool, and as the previous CNI."""

import json
import os

import pytest

from dataplane.cni import previous_cni
from dataplane.cni.install import CONFLIST_NAME, write_conflist
from tests.harness.cni.node import V4, V6
from tests.harness.lab import binaries
from tests.harness.prerequisites import require

pytestmark = pytest.mark.long

SMALL = ("10.244.1.0/29", "fd00:10:244:1::/125")


@pytest.fixture
def cnitool(node, reference_plugins):
    program = binaries.find("cnitool")
    require(program, "cnitool")

    def run(command, pod, *chained):
        write_conflist(node.folder, node.state_dir)
        file = node.folder / CONFLIST_NAME
        conflist = json.loads(file.read_text())
        conflist["plugins"][1:] = chained
        if chained:  # older reference plugins do not know 1.1.0
            conflist["cniVersions"] = ["1.0.0"]
        file.write_text(json.dumps(conflist))
        paths = {"NETCONFPATH": str(node.folder), "CNI_PATH": f"{node.bin_dir}:{reference_plugins}"}
        # libcni keeps its cache in /var/lib/cni, and must not leave it on the machine.
        (node.folder / "lib").mkdir(exist_ok=True)
        private = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount --bind "$0" /var/lib && exec "$@"',
            node.folder / "lib",
        ]
        done = node.run(*private, program, command, "dataplane", pod.path, env=os.environ | paths)
        assert done.returncode == 0, done.stderr
        return [
            entry["address"].partition("/")[0] for entry in json.loads(done.stdout or "{}").get("ips", ())
        ]

    return run


def test_cnitool_adds_checks_and_deletes_with_our_conflist(node, cnitool):
    node.start_agent(V4, V6)
    pod = node.new_pod()
    addresses = cnitool("add", pod)
    assert len(addresses) == 2 and all(map(node.reaches, addresses))
    cnitool("check", pod)
    cnitool("del", pod)
    assert (node.links(), node.recorded()) == (set(), [])


def test_chained_plugins_find_both_ends(node, cnitool):
    node.start_agent(V4, V6)
    pod = node.new_pod()
    chain = [
        {"type": "tuning", "sysctl": {"net.ipv4.conf.eth0.arp_notify": "1"}},
        {"type": "bandwidth", "ingressRate": 8_000_000, "ingressBurst": 800_000},
    ]
    assert all(map(node.reaches, cnitool("add", pod, *chain)))
    assert pod.sysctl("ipv4/conf/eth0/arp_notify") == "1"
    assert node.ip(f"link show {node.links().pop()}")[0]["qdisc"] == "tbf"
    cnitool("del", pod, *chain)
    assert node.links() == set()


def test_mac_that_a_chained_plugin_sets_is_followed(node, cnitool):
    node.start_agent(V4, V6)
    pod, mac = node.new_pod(), "02:00:00:00:00:2a"
    addresses = cnitool("add", pod, {"type": "tuning", "mac": mac})
    node.call(node.pods.maintain)
    assert [port.pod_mac for port in node.backend.ports.values()] == [mac]
    assert len(pod.ip("neigh show nud permanent")) == 2
    assert all(map(node.reaches, addresses))


def test_mac_that_changes_long_after_add_is_followed(node):
    node.start_agent(V4, V6)
    pod = node.add_pod()
    for _ in range(5):
        node.call(node.pods.maintain)
    pod.ip("link set eth0 address 02:00:00:00:00:2b")
    for _ in range(15):
        node.call(node.pods.maintain)
    assert all(map(node.reaches, pod.addresses))


@pytest.fixture
def add_old_pod(node, reference_plugins, monkeypatch):
    monkeypatch.setattr(previous_cni, "HOST_LOCAL_DIRS", (node.folder / "networks",))
    node.sysctl("ipv6/conf/default/accept_dad", "0")
    ipam = {
        "type": "host-local",
        "dataDir": str(node.folder / "networks"),
        "ranges": [[{"subnet": cidr}] for cidr in SMALL],
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    }

    def add(plugin, **settings):
        pod = node.new_pod()
        pod.sysctl("ipv6/conf/default/accept_dad", "0")
        config = {"cniVersion": "1.0.0", "name": "old", "type": plugin, "ipam": ipam, **settings}
        pod.addresses = node.cni("ADD", pod, plugin=reference_plugins / plugin, config=config).addresses
        return pod

    return add


@pytest.mark.parametrize(("plugin", "settings"), [("ptp", {}), ("bridge", {"isGateway": True})])
def test_old_pod_keeps_its_addresses_and_its_traffic_until_it_goes(node, add_old_pod, plugin, settings):
    old = add_old_pod(plugin, **settings)
    (node.folder / "networks").rename(node.folder / "unknown")  # the kernel alone has to tell
    node.start_agent(*SMALL)
    new = [node.add_pod() for _ in range(4)]
    assert not set(old.addresses) & {address for pod in new for address in pod.addresses}
    assert "1 of them by pods of another CNI" in node.cni("ADD", node.new_pod()).message
    assert all(map(old.reaches, new[0].addresses)) and all(map(new[1].reaches, old.addresses))

    node.lose(old)
    assert node.cni("DEL", new[0]).code == 0
    assert set(old.addresses) <= {*node.add_pod().addresses, *node.add_pod().addresses}


def test_del_stops_answering_on_the_old_bridge(node, add_old_pod):
    add_old_pod("bridge", isGateway=True)
    node.start_agent(*SMALL)
    pod = node.add_pod()
    assert {entry["dst"] for entry in node.ip("neigh show proxy")} == set(pod.addresses)
    assert node.cni("DEL", pod).code == 0
    assert node.ip("neigh show proxy") == []


def test_host_local_file_counts_only_while_its_pod_lives(node, add_old_pod):
    node.ip("link add uplink up type veth peer name switch")
    node.ip("link set switch up")
    gone, live = (add_old_pod("macvlan", master="uplink") for _ in range(2))
    gone.remove()
    node.start_agent(*SMALL)
    assert node.add_pod().addresses == gone.addresses
    assert not set(node.add_pod().addresses) & set(live.addresses)


def test_host_routes_and_the_nodes_own_addresses_are_passed_over(node):
    node.ip("link add tap up type veth peer name guest")
    node.ip("link set guest up")
    for own, routed, cidr in (("10.244.1.2", "10.244.1.3", V4), ("fd00:10:244:1::2", "fd00:10:244:1::3", V6)):
        node.ip(f"addr add {own} dev lo")
        node.ip(f"route add {routed} dev tap")
        node.ip(f"route add blackhole {cidr}")
    node.start_agent(V4, V6)
    assert node.add_pod().addresses == ["10.244.1.4", "fd00:10:244:1::4"]
