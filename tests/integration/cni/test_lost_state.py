"""The state file is gone, damaged, outdated or cannot be written."""

import shutil
import subprocess
from ipaddress import ip_network

import pytest
from msgspec.structs import replace

from dataplane.cni.link_alias import parse_alias
from tests.harness.cni.node import RUNTIME_CONFIG, V4, V6, PluginOutput, kill_agent_during_add, lose_state
from tests.harness.lost_state import full

pytestmark = pytest.mark.long

CART = "K8S_POD_NAMESPACE=shop;K8S_POD_NAME=cart;K8S_POD_UID=0b6f2c1e-5d0c-4a77-9d1e-3f6a8c2b7e10"
LOSSES = {
    "removed": lambda file: file.unlink(),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:200]),
    "zeroed": lambda file: file.write_bytes(bytes(500)),
    "misaddressed": lambda file: file.write_text(file.read_text().replace("10.244.1.2", "10.244.1.9")),
    "no folder": lambda file: shutil.rmtree(file.parent),
}


def attachments(node):
    """A burst that the agent chose comes back as a number."""

    def plain(limit):
        return limit and replace(limit, burst=None)

    return {
        replace(
            each, veth=replace(each.veth, ingress=plain(each.veth.ingress), egress=plain(each.veth.egress))
        )
        for each in node.call(node.pods.attachments)
    }


def collect(node, *kept, name="dataplane"):
    valid = [{"containerID": pod.name, "ifname": "eth0"} for pod in kept]
    assert node.cni("GC", config={"name": name, "cni.dev/valid-attachments": valid}).code == 0


@pytest.fixture
def small_folder(node):
    node.state_dir.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", node.state_dir], check=True)
    yield node.state_dir
    subprocess.run(["umount", "--lazy", node.state_dir], check=True)


@pytest.mark.parametrize("loss", LOSSES)
def test_every_field_comes_back_from_the_kernel(node, loss):
    node.start_agent()
    node.call(node.pods.configure, tuple(map(ip_network, (V4, V6))), 1500, 1450)
    pod = node.add_pod(config={"runtimeConfig": RUNTIME_CONFIG}, CNI_ARGS=CART)
    assert node.cni("ADD", pod, CNI_IFNAME="net1", config={"name": "second"}).code == 0
    before, ports = attachments(node), node.backend.ports
    shaping = node.run("tc", "qdisc").stdout
    node.stop_agent()
    LOSSES[loss](node.state_dir / "ipam.json")
    node.restart_agent()
    assert (attachments(node), node.backend.ports) == (before, ports)
    assert node.recorded() == [pod.name] * 2
    node.run("tc", "qdisc", "del", "dev", ports[min(ports)].name, "root")
    node.call(node.pods.upkeep.repair)
    assert node.run("tc", "qdisc").stdout == shaping
    node.configure(V4, V6)
    assert node.cni("CHECK", pod).code == 0
    assert node.add_pod().addresses == ["10.244.1.4", "fd00:10:244:1::4"]


@pytest.mark.parametrize("aliases_too", [False, True])
def test_a_rebuilt_pod_answers_to_every_command(node, aliases_too):
    node.start_agent(V4, V6)
    kept, deleted, deleted_meanwhile, _ = (node.add_pod() for _ in range(4))
    lose_state(node, aliases=aliases_too)
    assert node.cni("DEL", deleted_meanwhile).code == 0
    node.restart_agent(V4, V6)
    assert len(node.links()) == 3
    assert node.cni("CHECK", kept).code == node.cni("DEL", deleted).code == 0
    collect(node, name="another")
    assert len(node.links()) == 2
    collect(node, kept)
    assert len(node.links()) == len(node.backend.ports) == len(node.recorded()) == 1
    assert all(map(node.reaches, kept.addresses))
    assert all(map(node.reaches, node.cni("ADD", kept).addresses))


def test_a_link_that_is_down_keeps_its_addresses(node):
    node.start_agent(V4, V6)
    pod = node.add_pod()
    lose_state(node)
    node.ip(f"link set {node.links().pop()} down")
    node.restart_agent(V4, V6)
    assert not set(node.add_pod().addresses) & set(pod.addresses)
    node.call(node.pods.upkeep.repair)
    assert all(map(node.reaches, pod.addresses))


def test_a_pod_cannot_choose_its_addresses(node):
    node.start_agent(V4)
    pod = node.add_pod()
    pod.ip("address del 10.244.1.2/32 dev eth0")
    pod.ip("address add 10.244.1.77/32 dev eth0")
    lose_state(node)
    node.restart_agent(V4)
    assert [str(port.addresses[0]) for port in node.backend.ports.values()] == pod.addresses


def test_what_does_not_fit_in_the_alias_is_left_to_the_pod_object(node):
    node.start_agent(V4)
    many = [{"hostPort": port, "containerPort": port} for port in range(9000, 9020)]
    node.add_pod(config={"runtimeConfig": {"portMappings": many}}, CNI_ARGS=CART)
    node.add_pod(CNI_ARGS=f"K8S_POD_NAMESPACE=shop;K8S_POD_NAME={'n' * 253}")
    lose_state(node)
    node.restart_agent(V4)
    assert {(each.pod_name, each.follows_pod) for each in attachments(node)} == {("cart", True), ("", True)}


@pytest.mark.parametrize(
    "text", ["", "mine", "[1]", '["eth0","a","b","",[[0,80,"TCP",""]]]', "[" * 255, "\udcff"]
)
def test_someone_elses_alias_is_not_read(text):
    assert parse_alias(text) is None


def test_a_running_agent_puts_back_the_file_and_the_aliases(node):
    node.start_agent(V4)
    pod = node.add_pod(CNI_ARGS=CART)
    before = node.ip("link")
    node.run("ip", "link", "set", node.links().pop(), "alias", "mine")
    node.call(node.pods.upkeep.repair)
    assert [link.get("ifalias") for link in node.ip("link")] == [link.get("ifalias") for link in before]
    for loss in LOSSES.values():
        loss(node.state_dir / "ipam.json")
        node.call(node.pods.maintain)
        assert node.recorded() == [pod.name]


def test_pods_come_and_go_on_a_full_folder(node, small_folder):
    node.start_agent("10.244.1.0/29", V6)
    first, *others = (node.add_pod() for _ in range(5))
    with full(small_folder):
        assert node.cni("DEL", first).code == 0
        heir = node.add_pod(config={"runtimeConfig": RUNTIME_CONFIG}, CNI_ARGS=CART)
        assert heir.addresses[0] == first.addresses[0]
        assert "No space left" in node.pods.file_fault
        before = attachments(node)
        node.restart_agent("10.244.1.0/29", V6)
        assert attachments(node) == before
        assert all(map(node.reaches, heir.addresses))
        assert node.cni("ADD", node.new_pod()).code == 100
    node.call(node.pods.maintain)
    assert (node.pods.file_fault, node.recorded()) == (None, [pod.name for pod in (*others, heir)])


@pytest.mark.parametrize("step", ["created", "host end", "pod end", "complete"])
def test_add_outlives_a_killed_agent_on_a_full_folder(node, small_folder, step):
    pod = node.new_pod()
    with full(small_folder):
        shim = kill_agent_during_add(node, pod, step)
        node.start_agent(V4, V6)
        assert all(map(node.reaches, PluginOutput(shim).addresses))
        assert len(node.links()) == len(node.backend.ports) == 1


def test_a_pod_whose_completion_was_not_written_is_kept(node, small_folder):
    node.start_agent(V4)
    node.backend.on_add = lambda port: (small_folder / ".ipam.json.draft").mkdir()
    pod = node.add_pod()
    node.restart_agent(V4)
    assert node.cni("CHECK", pod).code == 0
