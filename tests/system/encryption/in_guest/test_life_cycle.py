"""One cluster's life with encryption, from `off` to `require` and back.

With --exhaustive the agents publish their keys on a real API server, which emulation makes very slow.

The tests run in order, since an emulated agent is slow to start. n1 runs eBPF, and reaches n2 directly. n3 is
on another subnet, so that its clear path is the VXLAN tunnel.
"""

import json
import tarfile
import time
from base64 import b64decode
from contextlib import closing, nullcontext
from http.client import HTTPConnection
from ipaddress import ip_network
from signal import SIGKILL

import pytest
from pyroute2 import WireGuard

from control.lab.cluster import Lab
from control.lab.node import METRICS_ADDRESS
from control.lab.traffic import ask, eventually
from control.model.objects import KEY_ANNOTATION
from tests.harness.encryption import (
    check_paths,
    copy_keys,
    leftovers,
    open_connections,
    paths_between_nodes,
    public_key,
    repeating,
    seen_by,
    send_marker,
    stored_node,
    wait_until_encrypted,
)
from tests.harness.lab.api_lab import ApiLab
from tests.harness.probes import nft_table, outcome, steps, trace
from tests.harness.steady import steady_traffic
from tests.harness.vm.guest import READY_SECONDS, SlowWorld
from tests.harness.vm.values import PATIENCE
from tests.harness.wiretap import wiretap
from tests.harness.world import PORT, query

BLOCKED_PORT = """
    chain arriving { type filter hook input priority 0; udp dport 8474 drop; }
    chain leaving { type filter hook output priority 0; udp dport 8474 drop; }"""


@pytest.fixture(scope="module")
def world(in_sandbox, request):
    has_api = request.config.getoption("--exhaustive")
    with SlowWorld(
        ("ebpf", "netlink", "netlink"), lab_type=ApiLab if has_api else Lab, far_nodes=[3]
    ) as world:
        world.n3 = world.nodes[2]
        with nullcontext() if has_api else repeating(lambda: copy_keys(world.lab)):
            yield world


@pytest.fixture(scope="module")
def paths(world):
    """Twelve paths for each pair of pods. The first 24 are between n1 and n2."""
    client, remote, third = world.client, world.remote, world.third
    pairs = ((client, remote), (remote, client), (client, third), (third, remote))
    return [path for pair in pairs for path in paths_between_nodes(world, *pair)]


def is_pod_to_node(path):
    client, address, _ = path
    return hasattr(client, "node") and address.startswith(("192.168.7", "fd00:7"))


def crosses_subnets(world, path):
    return path[0] is world.third or path[1] in world.n3.addresses.values()


def roll(nodes, mode):
    for node in nodes:
        if node.agent.poll() is None:
            node.stop_agent()
        node.start_agent(f"--encryption={mode}", wait=False)
        node.wait_until_ready(READY_SECONDS)


def metrics(node):
    with node.entered(), closing(HTTPConnection(*METRICS_ADDRESS, timeout=PATIENCE)) as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode().splitlines()


def published_key(world, node):
    return stored_node(world.lab, node)["metadata"].get("annotations", {}).get(KEY_ANNOTATION)


def test_the_wiretap_sees_every_path_while_encryption_is_off(world, paths):
    check_paths(paths)
    for path in paths:
        with wiretap(world.lab) as clear:
            check_paths([path])
        assert clear, path


def test_a_roll_to_prefer_and_then_to_require_breaks_no_connection(world, paths):
    # A pod's masqueraded connection to a node is the one kind that cannot be encrypted both ways.
    masqueraded = [path for path in paths if is_pod_to_node(path) and crosses_subnets(world, path)]
    with open_connections(set(paths) - set(masqueraded)):
        with open_connections(masqueraded):
            roll([world.n2], "prefer")
            assert seen_by(world.n2) == {"n1": ("no-key", {"direct"}), "n3": ("no-key", {"vxlan"})}
            eventually(lambda: query(world.n2, "status")["problems"] == [], PATIENCE)
            roll([world.n1, world.n3], "prefer")
            wait_until_encrypted(world.nodes)
        time.sleep(2)  # for their last segments
        keys = list(map(public_key, world.nodes))
        assert keys == [published_key(world, node) for node in world.nodes] and len(set(keys)) == 3
        with wiretap(world.lab) as clear:
            check_paths(paths)
            with steady_traffic(paths[:12], longest=READY_SECONDS, pause=2):
                roll(world.nodes, "require")
            check_paths(paths)
    assert clear == []
    assert list(map(public_key, world.nodes)) == keys


def test_the_mtu_follows_and_policy_holds(world, family):
    assert "mtu 1440" in world.client.run("ip", f"-{family}", "route", "show", "default")
    policy = {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": "only-the-client", "namespace": "default"},
        "spec": {
            "podSelector": {},
            "ingress": [{"from": [{"ipBlock": {"cidr": world.n1.pod_cidr(family)}}]}],
        },
    }
    world.lab.apply(policy)
    try:
        addresses = [server.address(family) for server in (world.client, world.remote)]
        eventually(
            lambda: {outcome(world.third, each, PORT, timeout=2) for each in addresses} == {"dropped"},
            PATIENCE,
        )
        assert outcome(world.client, world.remote.address(family), PORT, timeout=PATIENCE) == "remote"
    finally:
        world.lab.delete(policy)
    check_paths([(world.third, server.address(family), PORT) for server in (world.client, world.remote)])


def test_an_error_about_a_packet_for_a_pod_is_encrypted_too(world, family):
    for sender, node in ((world.n1, world.n2), (world.n2, world.n1)):
        nobody = str(ip_network(node.pod_cidr(family))[200])
        with wiretap(world.lab) as clear:
            send_marker([(sender, nobody, PORT)])
            time.sleep(1)  # the kernel limits its errors
            with pytest.raises(OSError, match=r"No route to host|unreachable"):
                ask(sender, nobody, PORT, timeout=PATIENCE)
        assert clear == []


def test_a_node_reaches_a_node_port_on_anothers_second_address(world, family):
    for client, server in ((world.n1, world.remote), (world.n2, world.client)):
        service, node = world.service(server), server.node
        second = {4: "192.168.77.20{}/24", 6: "fd00:77::20{}/64"}[family].format(node.number)
        node.ip([f"address add {second} dev eth0 preferred_lft 0"])
        check_paths([(client, second.partition("/")[0], service.node_port)])
        node.ip([f"address delete {second} dev eth0"])


def test_each_tool_shows_the_state_and_none_the_private_key(world, tmp_path):
    for node, pod, other in ((world.n1, "client", "remote"), (world.n2, "remote", "client")):
        status = query(node, "status")
        assert (status["problems"], status["encryption"]["peers"]) == ([], {"encrypted": 2})
        assert status["encryption"]["podRanges"] == ["10.244.0.0/16", "fd00:10:244::/48"]
        assert 'dataplane_encryption_peers{state="encrypted"} 2.0' in metrics(node)
        found = eventually(lambda: trace(node, f"default/{pod}", f"default/{other}", PORT), READY_SECONDS)  # noqa: B023
        assert found["verdict"] == "forwarded"
        assert [step["state"] for step in steps(found, "encryption")] == ["encrypted"]
    with world.n2.entered(), WireGuard() as link:
        private = link.info("dpwg")[0].get("WGDEVICE_A_PRIVATE_KEY")
    archive = tmp_path / "dump.tar.gz"
    assert world.n2.dpctl("dump", str(archive)).returncode == 0
    with tarfile.open(archive) as opened:
        files = {each.name: opened.extractfile(each).read() for each in opened if each.isfile()}
    (report,) = (json.loads(content) for name, content in files.items() if name.endswith("doctor.json"))
    assert report["findings"] == []
    written = [*files.values(), world.n2.agent_log().encode(), "".join(metrics(world.n2)).encode()]
    written += [file.read_bytes() for file in world.n2.state_dir.rglob("*") if file.is_file()]
    assert not [text for text in written for form in (private, b64decode(private)) if form in text]


def test_a_link_that_is_deleted_comes_back_with_a_new_key_and_peers_follow(world, paths):
    with wiretap(world.lab) as clear, repeating(lambda: send_marker(paths), 1), open_connections(paths[:24]):
        for node in (world.n1, world.n2):
            before = public_key(node)
            node.ip(["link delete dpwg"])
            eventually(lambda: published_key(world, node) != before, PATIENCE)  # noqa: B023
            wait_until_encrypted(world.nodes)
        check_paths(paths)
    assert clear == []


def test_nothing_leaves_in_the_clear_without_the_agent_and_the_link(world, paths):
    nodes = (world.n1, world.n2)
    with wiretap(world.lab) as clear, repeating(lambda: send_marker(paths), 1):
        for node in nodes:
            node.stop_agent(SIGKILL)
        check_paths(paths[:24])
        for node in nodes:
            node.ip(["link delete dpwg"])
        time.sleep(3)
        assert outcome(world.client, world.remote.address(4), PORT) == "dropped"
        for node in nodes:
            node.start_agent("--encryption=require", wait=False)
        for node in nodes:
            node.wait_until_ready(READY_SECONDS)
        wait_until_encrypted(world.nodes)
        check_paths(paths)
    assert clear == []


def test_a_node_that_leaves_and_joins_is_never_reached_in_the_clear(world, paths):
    with (
        wiretap(world.lab) as clear,
        repeating(lambda: send_marker(p for p in paths if not is_pod_to_node(p))),
    ):
        world.lab.delete(world.n3.manifest())
        eventually(lambda: "n3" not in seen_by(world.n1), PATIENCE)
        found = trace(world.n1, "default/client", world.third.address(4), PORT)
        assert (found["verdict"], found["reason"]) == ("dropped", "unencrypted")
        time.sleep(2)
        world.lab.apply(world.n3.manifest())
        wait_until_encrypted(world.nodes)
        check_paths(paths)
    assert clear == []


def test_a_blocked_port_is_named_and_only_prefer_goes_round_it(world, paths):
    roll([world.n2, world.n3], "prefer")
    to_n3, to_n1 = ((world.remote, pod.address(4), PORT) for pod in (world.third, world.client))
    with nft_table(world.n2, BLOCKED_PORT):
        with repeating(lambda: send_marker(paths), 1):
            wanted = {"n1": ("stale", {"wireguard"}), "n3": ("stale", {"vxlan"})}
            eventually(lambda: seen_by(world.n2) == wanted, 3 * PATIENCE)
            check_paths([to_n3])
        assert outcome(*to_n1, timeout=2) == "dropped"
        (problem,) = (each for each in query(world.n2, "status")["problems"] if "stale handshake" in each)
        assert "n1, n3" in problem and "8474" in problem
        assert 'dataplane_encryption_peer_fault{peer="n3",state="stale"} 1.0' in metrics(world.n2)
        findings = {each["check"]: each["problem"] for each in world.n2.dpctl_json("doctor")["findings"]}
        assert "UDP port 8474 seems blocked: n1 (a stale handshake" in findings["encryption"]
        assert "WireGuard's packets" in findings["input-drop"]
    wait_until_encrypted(world.nodes)


def test_a_roll_back_to_off_breaks_no_connection_and_leaves_nothing(world, paths):
    # The tunnel cannot carry a pod's own address to a node.
    lasting = [path for path in paths if not (is_pod_to_node(path) and crosses_subnets(world, path))]
    lasting = [path for path in lasting if path[0] is not world.outside or path in paths[:24]]
    with open_connections(lasting):
        roll([world.n1], "prefer")
        roll([world.n2, world.n1], "off")
        eventually(
            lambda: seen_by(world.n3) == {"n1": ("no-key", {"vxlan"}), "n2": ("no-key", {"vxlan"})}, PATIENCE
        )
        for node in (world.n1, world.n2):
            assert published_key(world, node) is None
            eventually(lambda: not leftovers(node), 3 * PATIENCE)  # noqa: B023
            assert query(node, "status")["mtu"] == 1450
    check_paths(paths)


def test_uninstall_removes_it_all(world):
    roll([world.n3], "require")
    assert set(leftovers(world.n3)) == {"link", "rules", "routes", "table", "rp_filter"}
    world.n3.stop_agent()
    done = world.n3.dpctl("uninstall", "--force", *world.n3.folder_flags())
    assert done.returncode == 0, done.stdout
    assert leftovers(world.n3) == []
