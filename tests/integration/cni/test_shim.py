"""What the shim does without a working agent."""

import json
import socket
import subprocess

import pytest

from dataplane.cni.protocol import VERSIONS
from tests.harness.cni.node import V4, PluginOutput

IMPATIENT = {"agentWaitSeconds": 0.3}


@pytest.fixture
def listener(node):
    """A socket in the agent's place, on which nobody answers unless the test does."""
    node.state_dir.mkdir()
    with socket.socket(socket.AF_UNIX) as made:
        made.bind(str(node.state_dir / "cni.sock"))
        made.listen()
        made.settimeout(30)
        yield made


@pytest.mark.parametrize("plugin", ["dataplane", "loopback"])
def test_version_lists_what_the_agent_supports(node, plugin):
    body = node.cni("VERSION", plugin=plugin, config='{"cniVersion": "0.4.0"}').body
    assert body == {"cniVersion": "0.4.0", "supportedVersions": list(VERSIONS)}
    assert node.cni("VERSION", plugin=plugin, config="").body["cniVersion"] == VERSIONS[-1]


def test_shim_needs_no_library(node):
    """The node's C library may be any, or none: an empty root has to do."""
    done = subprocess.run(["chroot", node.bin_dir, "/dataplane"], capture_output=True, text=True)
    assert "The container runtime calls it" in done.stderr


@pytest.mark.parametrize("agent", ["absent", "stuck"])
@pytest.mark.parametrize(
    ("command", "code"), [("ADD", 11), ("CHECK", 11), ("GC", 11), ("STATUS", 0), ("DEL", 0)]
)
def test_answers_when_the_agent_does_not(node, request, agent, command, code):
    if agent == "stuck":
        request.getfixturevalue("listener")
    answer = node.cni(command, node.new_pod(), config=IMPATIENT)
    assert answer.code == code
    assert code == 0 or "cni.sock" in answer.message
    assert len(list(node.state_dir.glob("deleted/*"))) == (command == "DEL" and agent == "stuck")


def test_half_a_reply_is_not_believed(node, listener):
    shim = node.begin("ADD", node.new_pod())
    for reply in (b"", b'0\n{"ips": [', b"nonsense\0", b'0\n{"ips": []}\0'):
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            assert stream.read().startswith(b"CNI_COMMAND=ADD\0")
            connection.sendall(reply)
    assert PluginOutput(shim).body == {"ips": []}


def test_container_id_never_becomes_a_path(node):
    node.state_dir.mkdir()
    assert node.cni("DEL", node.new_pod(), CNI_CONTAINERID="../../escape").code == 0
    assert len(list(node.state_dir.glob("deleted/*"))) == 1
    assert list(node.folder.rglob("*escape*")) == []


def test_state_dir_is_found_among_lookalikes_and_unescaped(node):
    node.state_dir = node.folder / 'a&"é'
    node.start_agent(V4)
    config = {
        "args": {"stateDir": "/nowhere", "list": [{"a": "}]"}, 1]},
        "note": '", "stateDir": "/nowhere\\',
        "stateDirs": None,
        "stateDir": str(node.state_dir),
        "cniVersion": "1.1.0",
        "name": "dataplane",
    }
    as_go_writes_it = json.dumps(config, indent=1, ensure_ascii=False).replace("&", r"\u0026")
    assert node.cni("GC", config=as_go_writes_it).code == 0


@pytest.mark.parametrize(
    ("command", "config", "code", "cause"),
    [
        ('RE"MOVE\n', {}, 4, "CNI_COMMAND"),
        ("STATUS", {"cniVersion": "1.0.0"}, 1, "1.1.0"),
        ("ADD", "", 6, "JSON"),
        ("ADD", '{"cniVersion": "1.1.0', 6, "JSON"),
        ("ADD", '{"cniVersion": "\\', 6, "JSON"),
        ("ADD", {"cniVersion": "0.2.0"}, 1, "0.2.0"),
        ("ADD", {"stateDir": None}, 7, "stateDir"),
        ("ADD", {"stateDir": "relative"}, 7, "stateDir"),
        ("ADD", {"stateDir": "/" + "x" * 98}, 7, "at most 98 bytes"),
        ("ADD", {"agentWaitSeconds": "long"}, 7, "agentWaitSeconds"),
        ("ADD", {"padding": "x" * 2**20}, 7, "larger than"),
    ],
)
def test_bad_input_is_named(node, command, config, code, cause):
    answer = node.cni(command, config=config)
    assert answer.code == code and cause in answer.message


def test_loopback_works_without_the_agent(node):
    pod = node.new_pod()
    assert node.cni("CHECK", pod, plugin="loopback").message == "lo is down"
    # containerd's own configuration
    config = '{"cniVersion": "0.3.1", "name": "cni-loopback", "type": "loopback"}'
    body = node.cni("ADD", pod, plugin="loopback", config=config, CNI_IFNAME="lo").body
    assert body["interfaces"] == [{"name": "lo", "sandbox": str(pod.path)}]
    assert body["ips"] == [{"version": "4", "address": "127.0.0.1/8", "interface": 0}]
    assert pod.reaches("127.0.0.1") and node.cni("CHECK", pod, plugin="loopback").code == 0
    pod.remove()
    assert node.cni("DEL", pod, plugin="loopback").code == 0
    assert node.cni("ADD", pod, plugin="loopback").code == 4


def test_loopback_passes_an_earlier_result_on(node):
    previous = {"cniVersion": "1.1.0", "ips": [{"address": "192.0.2.7/32"}]}
    assert (
        node.cni("ADD", node.new_pod(), plugin="loopback", config={"prevResult": previous}).body == previous
    )
