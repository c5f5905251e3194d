"""The CNI commands, from the shim to the kernel."""

import errno
import os
import resource
import threading
from contextlib import suppress

import pytest

from control.lab.traffic import eventually
from dataplane.errors import DataplaneError
from tests.harness.cni.node import V4, V6, PluginOutput


def assert_nothing_left(node, pod):
    assert (node.links(), pod.links(), node.backend.ports, node.recorded()) == (set(), set(), {}, [])


@pytest.mark.parametrize("version", ["0.3.1", "0.4.0", "1.0.0", "1.1.0"])
def test_result_has_the_shape_of_its_version(node, version):
    node.start_agent(V4, V6, mtu=1450)
    pod = node.new_pod()
    body = node.cni("ADD", pod, config={"cniVersion": version}).body
    (port,) = node.backend.ports.values()
    mtu = {"mtu": 1450} if version == "1.1.0" else {}
    v4, v6 = ({"version": "4"}, {"version": "6"}) if version.startswith("0.") else ({}, {})
    assert body == {
        "cniVersion": version,
        "interfaces": [
            {"name": port.name, "mac": port.host_mac, **mtu},
            {"name": "eth0", "mac": port.pod_mac, "sandbox": str(pod.path), **mtu},
        ],
        "ips": [
            {"address": "10.244.1.2/32", "gateway": "10.244.1.1", "interface": 1, **v4},
            {"address": "fd00:10:244:1::2/128", "gateway": "fd00:10:244:1::1", "interface": 1, **v6},
        ],
        "routes": [{"dst": "0.0.0.0/0", "gw": "10.244.1.1"}, {"dst": "::/0", "gw": "fd00:10:244:1::1"}],
        "dns": {},
    }


def test_result_extends_that_of_earlier_plugins(node):
    node.start_agent(V4)
    previous = {"interfaces": [{"name": "lo"}], "ips": [{"address": "127.0.0.1/8", "interface": 0}]}
    body = node.cni("ADD", node.new_pod(), config={"prevResult": previous}).body
    owners = {entry["address"]: body["interfaces"][entry["interface"]]["name"] for entry in body["ips"]}
    assert owners == {"127.0.0.1/8": "lo", "10.244.1.2/32": "eth0"}


def test_attachments_name_the_pod_and_unknown_arguments_are_ignored(node, caplog):
    caplog.set_level("INFO")
    node.start_agent(V4, V6)
    pod = node.add_pod(CNI_ARGS="K8S_POD_NAMESPACE=shop;odd;X=a=b;;K8S_POD_NAME=web\x1b[2J\n1")
    (found,) = node.call(node.pods.attachments)
    assert (found.pod_namespace, found.pod_name) == ("shop", r"web\x1b[2J\n1")
    assert (found.container_id, found.interface, found.netns) == (pod.name, "eth0", str(pod.path))
    assert [found.link] == list(node.backend.ports.values())
    assert "shop/web" in caplog.text and all(message.isprintable() for message in caplog.messages)
    assert node.call(node.pods.address_usage) == {4: (1, 253), 6: (1, 2**64 - 2)}


def test_del_succeeds_before_add_after_it_and_again(node):
    node.start_agent(V4, V6)
    pod = node.new_pod()
    assert [node.cni(command, pod).code for command in ("DEL", "ADD", "DEL", "DEL")] == [0, 0, 0, 0]
    assert_nothing_left(node, pod)
    assert node.cni("CHECK", pod).code == 3


def test_del_needs_no_namespace(node):
    node.start_agent(V4)
    unnamed, gone = node.add_pod(), node.add_pod()
    node.lose(gone)
    assert node.cni("DEL", unnamed, CNI_NETNS="").code == node.cni("DEL", gone).code == 0
    assert_nothing_left(node, unnamed)


def test_repeated_add_gives_the_same_result_but_never_moves_a_pod(node):
    node.start_agent(V4)
    pod = node.new_pod()
    assert node.cni("ADD", pod).body == node.cni("ADD", pod).body
    answer = node.cni("ADD", node.new_pod(), CNI_CONTAINERID=pod.name)
    assert answer.code == 4 and "already attached" in answer.message
    assert node.cni("DEL", pod, config={"name": "another"}).code == 0
    assert node.reaches("10.244.1.2")


def test_parallel_adds_get_distinct_addresses(node):
    node.start_agent(V4, V6)
    pods = [node.new_pod() for _ in range(110)]
    answers = [PluginOutput(process) for process in [node.begin("ADD", pod) for pod in pods]]
    addresses = {address for answer in answers for address in answer.addresses}
    assert len(addresses) == 220
    assert all(map(node.reaches, addresses))


@pytest.mark.parametrize(
    "error", [DataplaneError("the map is full"), OSError(errno.E2BIG, "the map is full")]
)
def test_add_that_the_backend_refuses_leaves_nothing(node, error):
    def refuse(port):
        raise error

    node.start_agent(V4, V6)
    node.backend.on_add = refuse
    pod = node.new_pod()
    answer = node.cni("ADD", pod)
    assert answer.code == 999 and "the map is full" in answer.message
    assert_nothing_left(node, pod)


def test_add_that_fails_in_the_pod_leaves_nothing(node):
    node.start_agent(V4, V6)
    pod = node.new_pod()
    node.backend.on_add = lambda port: pod.ip("-6 route add unreachable default")
    answer = node.cni("ADD", pod)
    assert answer.code == 999 and "configure eth0 in the pod: File exists" in answer.message
    assert_nothing_left(node, pod)


def test_add_that_the_runtime_gave_up_leaves_nothing(node):
    node.start_agent(V4)
    pod, busy, given_up = node.new_pod(), threading.Event(), threading.Event()
    node.backend.on_add = lambda port: (busy.set(), given_up.wait(30))
    with node.begin("ADD", pod) as shim:
        assert busy.wait(30)
        shim.kill()
    given_up.set()
    assert node.call(node.pods.attachments) == []
    assert_nothing_left(node, pod)


def test_address_stays_taken_until_the_backend_has_forgotten_the_pod(node):
    def refuse(port):
        raise DataplaneError("busy")

    node.start_agent("10.244.1.0/30")
    pod = node.add_pod()
    node.backend.on_remove = refuse
    assert node.cni("DEL", pod).code == 999
    assert node.cni("ADD", node.new_pod()).code == 100
    node.backend.on_remove = lambda port: None
    node.call(node.pods.maintain)
    assert_nothing_left(node, pod)


def test_full_cidr_is_a_clear_error_until_a_pod_vanishes(node):
    node.start_agent(V6, "10.244.1.0/30")
    first, second = node.add_pod(), node.new_pod()
    answer = node.cni("ADD", second)
    assert answer.code == 100 and "10.244.1.0/30 is full" in answer.message
    assert (second.links(), node.recorded()) == (set(), [first.name])
    node.lose(first)
    assert node.cni("ADD", second).addresses == ["fd00:10:244:1::3", "10.244.1.2"]


def test_maintain_releases_a_pod_that_vanished(node):
    node.start_agent(V4)
    gone, kept = node.add_pod(), node.add_pod()
    node.lose(gone)
    node.call(node.pods.upkeep.repair)
    node.call(node.pods.maintain)
    assert node.recorded() == [kept.name]
    assert [str(port.addresses[0]) for port in node.backend.ports.values()] == kept.addresses


def test_pod_stays_while_the_agent_is_out_of_descriptors(node):
    node.start_agent(V4)
    pod = node.add_pod()
    node.call(node.pods.maintain)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        with suppress(OSError):
            node.call(node.pods.maintain)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert node.recorded() == [pod.name] and node.reaches(*pod.addresses)


def test_pod_stays_while_only_the_path_of_its_namespace_is_gone(node):
    node.start_agent(V4)
    pod = node.add_pod()
    with pod.path.open():
        pod.remove()
        node.call(node.pods.maintain)
        assert node.recorded() == [pod.name] and node.reaches(*pod.addresses)


@pytest.mark.parametrize("key", ["cni.dev/valid-attachments", "cni.dev/attachments"])
def test_gc_removes_what_this_network_does_not_list(node, key):
    node.start_agent(V4)
    listed, stale, other = node.add_pod(), node.add_pod(), node.add_pod(config={"name": "another"})
    assert node.cni("GC").code == 0
    assert len(node.recorded()) == 3
    assert node.cni("GC", config={key: [{"containerID": listed.name, "ifname": "eth0"}]}).code == 0
    assert (node.recorded(), stale.links()) == ([listed.name, other.name], set())
    assert node.cni("GC", config={key: None}).code == 0
    assert node.recorded() == [other.name]


def test_agent_without_a_pod_cidr_lets_add_wait_for_one(node, caplog):
    caplog.set_level("DEBUG", "dataplane.cni.pods")
    node.start_agent()
    assert node.cni("ADD", node.new_pod(), config={"agentWaitSeconds": 0.2}).code == 11
    pod = node.new_pod()
    waiting = node.begin("ADD", pod)
    refusal = f"ADD {pod.name} failed: the agent does not know this node's pod CIDR"
    eventually(lambda: refusal in caplog.text, 30)
    node.configure(V4)
    assert PluginOutput(waiting).addresses == ["10.244.1.2"]


@pytest.mark.parametrize(
    ("cidrs", "mtu", "cause"), [((V6,), 1279, "MTU of 1280"), ((V4, "10.0.0.0/24"), 1500, "more than one")]
)
def test_unusable_settings_are_refused(node, cidrs, mtu, cause):
    node.start_agent()
    with pytest.raises(DataplaneError, match=cause):
        node.configure(*cidrs, mtu=mtu)


def test_bad_variables_are_named_and_change_nothing(node):
    node.start_agent(V4)
    pod = node.new_pod()
    os.mkfifo(node.folder / "pipe")
    for name, value, cause in [
        ("CNI_CONTAINERID", "../escape", "CNI_CONTAINERID"),
        ("CNI_CONTAINERID", "", "CNI_CONTAINERID"),
        ("CNI_IFNAME", "sixteen-letters-", "CNI_IFNAME"),
        ("CNI_IFNAME", "eth%d", "CNI_IFNAME"),
        ("CNI_IFNAME", "..", "CNI_IFNAME"),
        ("CNI_IFNAME", "lo", "already has a link lo"),
        ("CNI_NETNS", "", "not the absolute path"),
        ("CNI_NETNS", str(node.folder / "missing"), "cannot see"),
        ("CNI_NETNS", str(node.folder / "pipe"), "not the absolute path of a network namespace"),
        ("CNI_NETNS", "/proc/self/ns/uts", "not a network namespace"),
        ("CNI_NETNS", str(node.path), "the node's own"),
    ]:
        answer = node.cni("ADD", pod, **{name: value})
        assert answer.code == 4 and cause in answer.message, (value, answer.message)
    assert node.links() == pod.links() == set()
