"""Every way of reaching other nodes."""

import pytest

from control.lab import objects
from control.lab.traffic import ask, eventually
from tests.harness.agents import paths, problem, restart, status, wait_for_paths, wait_until_healthy
from tests.harness.big_tcp import BIG, USUAL, limits_of, set_limits
from tests.harness.lossy_networks import found, in_a_cloud, wait_until_agreed
from tests.harness.node_contents import link_names, listed, snapshot
from tests.harness.probes import check_large_messages
from tests.harness.steady import check_basics, check_both_ways, reached
from tests.harness.world import PORT, World

pytestmark = pytest.mark.long


def test_auto_goes_direct_on_one_link_and_tunnels_to_a_known_cloud_unprobed(world):
    restart(world.nodes, "--routing=auto")
    wait_until_agreed(world, "direct", "direct")
    check_basics(world)
    world.n2.provider_id = "aws:///eu-west-1a/i-0123456789abcdef0"
    try:
        world.lab.apply(world.n2.manifest())
        wait_until_agreed(world, "vxlan", "vxlan")
        assert found(world.n1, world.n2, "filtered") == [False, False]
        with in_a_cloud(world):
            check_basics(world)
    finally:
        world.n2.provider_id = None


def test_peers_come_go_and_change_address(world):
    before = snapshot(world.n1)
    visitor = objects.node("visitor", ["192.168.77.60"], ["10.244.60.0/24", "fd00:10:244:60::/64"])
    world.lab.apply(visitor)
    wait_for_paths(world.n1, {"n2": {"vxlan"}, "visitor": {"vxlan"}})
    world.lab.delete(visitor)
    wait_for_paths(world.n1, {"n2": {"vxlan"}})
    assert snapshot(world.n1) == before

    usual, moved = world.n1.addresses, ["192.168.77.61/24 dev eth0", "fd00:77::61/64 dev eth0"]
    world.n1.ip(f"address add {address}" for address in moved)
    try:
        world.n1.addresses = {4: "192.168.77.61", 6: "fd00:77::61"}
        world.lab.apply(world.n1.manifest())
        check_basics(world)
        assert usual[4] not in str(snapshot(world.n2)["neighbours"])
    finally:
        world.n1.addresses = usual
        world.n1.ip(f"address del {address}" for address in moved)


def test_pods_run_on_while_their_node_is_deleted_and_registered_again(world):
    world.n2.stop_agent()  # so that it keeps its way back
    world.lab.delete(world.n1.manifest())
    problem(world.n1, "there is no Node n1")
    world.lab.apply(objects.node("n1", list(world.n1.addresses.values()), []))
    problem(world.n1, "has no pod CIDR")
    check_basics(world)
    restart([world.n1], wait=False)
    problem(world.n1, "has no pod CIDR")
    for family in world.families:
        assert ask(world.client, world.internet[family], PORT).source == world.n1.address(family)
        assert ask(world.client, world.remote.address(family), PORT).server == "remote"
    world.lab.apply(world.n1.manifest())
    wait_until_healthy(world.n1)


def mtus_of(pod):
    """Of its link, and of its default routes."""
    routes = [listed(pod, "ip", family, "route", "show", "default")[0] for family in ("-4", "-6")]
    return [
        listed(pod, "ip", "link", "show", "eth0")[0]["mtu"],
        *(each["metrics"][0]["mtu"] for each in routes),
    ]


def test_the_mtu_follows_the_uplink_and_large_messages_pass(world):
    def set_uplinks(mtu):
        world.lab.topology.switch.set_mtu(mtu)
        for pod in (world.client, world.neighbour, world.remote):
            eventually(lambda pod=pod: mtus_of(pod) == [mtu, mtu - 50, mtu - 50])
        assert status(world.n1)["mtu"] == mtu - 50

    try:
        for mtu in (9001, 1400):  # the traffic suite has 1500
            set_uplinks(mtu)
            for family in world.families:
                check_large_messages(world, family)
    finally:
        set_uplinks(1500)


@pytest.mark.parametrize("family", [4, 6], ids=["ipv4", "ipv6"])
def test_a_cluster_of_one_family(in_sandbox, family):
    with World(("ebpf", "netlink"), families=(family,)) as world:
        assert paths(world.n1) == {"n2": {"direct"}}
        check_both_ways(world)
        restart(world.nodes, "--routing=vxlan", *(["--mtu=1200"] if family == 4 else []))
        assert status(world.n1)["mtu"] == {4: 1200, 6: 1430}[family]
        check_both_ways(world)
        check_large_messages(world, family)


def test_direct_needs_no_tunnel(world):
    restart(world.nodes, "--routing=direct")
    assert (paths(world.n1), status(world.n1)["mtu"]) == ({"n2": {"direct"}}, 1500)
    assert "dptunnel" not in link_names(world.n1)
    check_basics(world)


def test_without_netkit_a_pod_gets_a_veth_and_the_agent_says_so(world):
    restart([world.n1], "--pod-link=netkit")
    pod = world.pod(world.n1)
    try:
        for family in world.families:
            assert reached(pod, world.remote.address(family)).source == pod.address(family)
        if listed(pod, "ip", "-details", "link", "show", "eth0")[0]["linkinfo"]["info_kind"] == "netkit":
            pytest.skip("this kernel has netkit")
        assert "cannot make a netkit pair" in problem(world.n1, "--pod-link netkit")
    finally:
        world.remove_pod(pod)


def test_ipv6_gets_no_big_tcp_without_room_for_its_jumbo_option(world):
    restart(world.nodes, "--routing=direct")
    set_limits(world.n1, BIG)
    try:
        eventually(lambda: limits_of(world.client) == (BIG.ipv4, USUAL.ipv6))
    finally:
        set_limits(world.n1, USUAL)
