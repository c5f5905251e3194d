"""The tests of traffic from outside once more, with XDP in the driver of every node."""

import pytest

from control.lab import xdp
from control.lab.traffic import Connection, ask, eventually
from tests.harness.agents import PATIENCE
from tests.harness.suites import collect, external, nat
from tests.harness.world import World, query, shared_world

NAT_FROM_OUTSIDE = {
    nat.test_a_backends_closed_port_is_refused_through_every_translation,
    nat.test_large_messages_pass_on_every_path,
    nat.test_stray_packets_end_no_connection_and_leak_no_address,
}

TestExternal = pytest.mark.long(collect(external))
TestNat = collect(nat, lambda test: test in NAT_FROM_OUTSIDE)


class XdpWorld(World):
    tunnelled = False

    def prepare(self):
        for node in self.nodes:
            xdp.prepare(self.lab, node)


@pytest.fixture(scope="module")
def running_world(in_sandbox):
    with shared_world(["ebpf"] * 3, "--xdp=on", world_type=XdpWorld) as world:
        yield world


def is_attached(node):
    return "prog/xdp" in node.run("ip", "link", "show", "eth0")


def test_the_driver_forwards_both_ways(world, family, protocol):
    service = world.service(world.remote)
    with Connection(world.outside, world.n1.address(family), service.node_port, protocol) as connection:
        before = xdp.packets_sent(world.n1)
        assert {connection.ask().server for _ in range(100)} == {"remote"}
        assert xdp.packets_sent(world.n1) - before > 150


def test_it_comes_back_when_removed(world):
    assert query(world.n1, "status")["xdp"] == {"links": ["eth0"], "reason": None}
    world.n1.ip(["link set eth0 xdpdrv off"])
    eventually(lambda: is_attached(world.n1))


@pytest.mark.long
def test_off_removes_it_and_a_driver_may_refuse(world):
    node, service = world.nodes[2], world.service(world.remote)

    def restart(mode, **options):
        node.stop_agent()
        node.start_agent(f"--xdp={mode}", **options)

    restart("off")
    assert not is_attached(node)
    assert "XDP off (--xdp is off)" in " ".join(node.dpctl("status").stdout.split())

    world.lab.topology.switch.ip([f"link set {node.name} mtu 65000"])  # more than a veth can hand to XDP
    restart("auto")
    assert "cannot attach XDP in the driver of eth0" in query(node, "status")["xdp"]["reason"]
    assert ask(world.outside, node.address(4), service.node_port).server == "remote"
    restart("on", wait=False)
    eventually(lambda: "--xdp on: cannot attach" in node.dpctl("status").stdout, PATIENCE)
    assert not node.is_ready()

    world.lab.topology.switch.ip([f"link set {node.name} mtu 1500"])
    node.wait_until_ready()
    assert is_attached(node)
