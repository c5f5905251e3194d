"""The lab's wiring, without agents."""

import errno
import subprocess
import sys

import pytest

from control.lab import sandbox
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.traffic import EchoServer, ask

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("in_sandbox")]


@pytest.fixture(scope="module")
def lab():
    with Lab(nodes=2, agents=False) as lab:
        yield lab


def test_nodes_are_numbered_alike_in_both_families(lab):
    node = lab.nodes[1]
    assert (node.name, node.address(4), node.address(6)) == ("n2", "192.168.77.12", "fd00:77::12")
    assert node.manifest()["spec"]["podCIDRs"] == ["10.244.2.0/24", "fd00:10:244:2::/64"]


def test_nodes_are_strict_and_do_not_forward(lab):
    settings = ["ipv4/conf/all/rp_filter", "ipv4/ip_forward", "ipv6/conf/all/forwarding"]
    assert lab.nodes[0].run("cat", *(f"/proc/sys/net/{name}" for name in settings)).split() == ["1", "0", "0"]


@pytest.mark.parametrize("family", [4, 6])
def test_nodes_reach_each_other_and_the_internet(lab, family):
    first, second = lab.nodes
    with EchoServer(second, 80), EchoServer(lab.outside, 80):
        assert ask(first, second.address(family), 80)[:2] == ("n2", first.address(family))
        assert ask(first, lab.internet[family], 80)[:2] == ("outside", first.address(family))


@pytest.mark.parametrize("pod_address", ["10.244.1.2", "fd00:10:244:1::2"])
def test_outside_has_no_route_to_pods(lab, pod_address):
    with pytest.raises(OSError) as failure:
        ask(lab.outside, pod_address, 80)
    assert failure.value.errno == errno.ENETUNREACH


def test_labs_are_apart_and_leave_nothing(lab):
    with Lab(nodes=2, agents=False) as other, EchoServer(other.nodes[1], 80):
        assert ask(other.nodes[0], "192.168.77.12", 80).server == "n2"
        with pytest.raises(ConnectionRefusedError):
            ask(lab.nodes[0], "192.168.77.12", 80)
    assert not other.topology.directory.exists()


def test_one_family_and_another_mtu():
    with Lab(nodes=1, families=(6,), mtu=9001, agents=False) as lab:
        uplink = lab.nodes[0].run("ip", "address", "show", "eth0")
        assert "mtu 9001" in uplink
        assert "inet " not in uplink
        with pytest.raises(LabError, match="n1 has no IPv4 address"):
            lab.nodes[0].address(4)


def test_a_failed_command_is_reported_in_its_own_words(lab):
    with pytest.raises(LabError, match='"eth9" does not exist'):
        lab.outside.run("ip", "link", "show", "eth9")


def test_refuses_to_run_outside_a_sandbox(monkeypatch):
    monkeypatch.setattr(sandbox, "is_inside", lambda: False)
    with pytest.raises(LabError, match="only in a sandbox"), Lab():
        pass


def test_the_machines_links_are_hidden_in_sysfs(lab):
    assert lab.nodes[0].run("ls", "/sys/class/net") == ""


def test_a_sandbox_has_only_loopback_and_passes_on_the_exit_code():
    script = "import socket; print(*(name for _, name in socket.if_nameindex())); exit(7)"
    done = subprocess.run(sandbox.wrap([sys.executable, "-c", script]), capture_output=True, text=True)
    assert done.returncode == 7
    assert "lo" in done.stdout.split()
    assert "eth0" not in done.stdout.split()
