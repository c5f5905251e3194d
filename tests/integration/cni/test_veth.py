"""What ADD builds, proved with pings."""

import pytest

from dataplane.kernel.tags import POD_LINK_PREFIX, ROUTE_PROTOCOL
from dataplane.node import pod_end
from tests.harness.cni.node import V4, V6

GATEWAYS = {V4: "10.244.1.1", V6: "fd00:10:244:1::1"}


def assert_connected(node, pod):
    for address in pod.addresses:
        assert node.reaches(address)
        assert pod.reaches(GATEWAYS[V6 if ":" in address else V4], "-I", address)


@pytest.mark.parametrize("ipv6_disabled", [False, True])
@pytest.mark.parametrize("cidrs", [(V4,), (V6,), (V6, V4)])
def test_pod_and_node_reach_each_other(node, cidrs, ipv6_disabled):
    pod = node.new_pod()
    for namespace in (node, pod):
        namespace.sysctl("ipv4/conf/all/rp_filter", "1")
        namespace.sysctl("ipv6/conf/all/disable_ipv6", str(int(ipv6_disabled)))
        namespace.sysctl("ipv6/conf/default/disable_ipv6", str(int(ipv6_disabled)))
    node.start_agent(*cidrs)
    pod.addresses = node.cni("ADD", pod).addresses
    assert pod.addresses == [GATEWAYS[cidr][:-1] + "2" for cidr in cidrs]
    assert_connected(node, pod)


def test_add_returns_only_once_the_pods_ipv6_address_is_local(node, monkeypatch):
    """The kernel's delay cannot be caused at will, so its first two answers are replaced."""
    answers, real = [], pod_end.look_up_route

    def late(*arguments):
        answers.append(real(*arguments)._replace(is_local=False) if len(answers) < 2 else real(*arguments))
        return answers[-1]

    monkeypatch.setattr(pod_end, "look_up_route", late)
    node.start_agent(V6)
    node.cni("ADD", node.new_pod())
    assert len(answers) >= 3 and answers[-1].is_local


def test_both_ends_are_as_the_backend_was_told(node):
    node.start_agent(V4, V6, mtu=1400)
    pod = node.add_pod()
    (port,) = node.backend.ports.values()
    (outer,), (inner,) = node.ip(f"addr show {port.name}"), pod.ip("addr show eth0")
    assert port.name.startswith(POD_LINK_PREFIX)
    assert list(map(str, port.addresses)) == pod.addresses
    assert (outer["ifindex"], outer["address"], outer["mtu"]) == (port.ifindex, port.host_mac, 1400)
    assert (inner["address"], inner["mtu"]) == (port.pod_mac, 1400)
    assert not any(entry.get("tentative") for entry in inner["addr_info"] + outer["addr_info"])
    assert [
        (entry["local"], entry["prefixlen"], entry.get("deprecated", False))
        for entry in outer["addr_info"]
        if entry["scope"] == "global"
    ] == [(GATEWAYS[V4], 32, False), (GATEWAYS[V6], 128, True)]
    assert node.sysctl(f"ipv6/conf/{port.name}/accept_ra") == "0"
    for family, address, gateway in zip(("-4", "-6"), pod.addresses, GATEWAYS.values(), strict=True):
        (route,) = node.ip(f"{family} route show proto {ROUTE_PROTOCOL}")
        assert (route["dst"], route["dev"], route["prefsrc"]) == (address, port.name, gateway)
        assert pod.ip(f"{family} route show default")[0]["gateway"] == gateway
        assert node.ip(f"{family} neigh show nud permanent")[0]["lladdr"] == port.pod_mac
        assert pod.ip(f"{family} neigh show nud permanent")[0]["lladdr"] == port.host_mac


def test_pods_reach_each_other_and_outlive_a_neighbour(node):
    node.sysctl("ipv4/ip_forward", "1")
    node.sysctl("ipv6/conf/all/forwarding", "1")
    node.start_agent(V4, V6)
    first, second, third = node.add_pod(), node.add_pod(), node.add_pod()
    assert node.cni("DEL", first).code == 0
    assert all(second.reaches(address) for address in third.addresses)
    assert node.cni("CHECK", second).code == 0  # the gateway, which all ends share, is still its source


def test_both_ends_are_down_until_the_backend_has_the_pod(node):
    node.start_agent(V4, V6)
    pod, flags = node.new_pod(), []
    node.backend.on_add = lambda port: flags.extend(
        node.ip(f"link show {port.name}")[0]["flags"] + pod.ip("link show eth0")[0]["flags"]
    )
    assert node.cni("ADD", pod).code == 0
    assert flags and "UP" not in flags


def test_second_interface_leaves_the_default_route_alone(node):
    node.start_agent(V4, V6)
    pod = node.new_pod()
    pod.ip("link add eth0 up type veth peer name other")
    pod.ip("link set other up")
    for family in ("-4", "-6"):
        pod.ip(f"{family} route add default dev eth0 metric 2000")
    rules = pod.ip("-4 rule") + pod.ip("-6 rule")
    node.ip("addr add 192.0.2.1/32 dev lo")
    node.ip("addr add 2001:db8::1/128 dev lo")

    answer = node.cni("ADD", pod, CNI_IFNAME="net1")
    assert answer.body["routes"] == []
    for address, far in zip(answer.addresses, ("192.0.2.1", "2001:db8::1"), strict=True):
        assert pod.ip(f"route get {far}")[0]["dev"] == "eth0"
        assert node.reaches(address, "-I", far)

    assert node.cni("DEL", pod, CNI_IFNAME="net1").code == 0
    assert (pod.links(), pod.ip("-4 rule") + pod.ip("-6 rule")) == ({"eth0", "other"}, rules)


def test_one_pod_takes_two_of_our_interfaces(node):
    node.sysctl("ipv4/conf/all/rp_filter", "1")
    node.start_agent(V4, V6)
    pod = node.add_pod()
    pod.addresses += node.cni("ADD", pod, CNI_IFNAME="net1").addresses
    assert len(set(pod.addresses)) == 4
    assert_connected(node, pod)


def test_a_changed_mtu_reaches_existing_pods_also_across_a_restart(node):
    node.start_agent(V4, V6)
    pod = node.add_pod()
    (name,) = node.links()
    for change, mtu in ((node.configure, 9001), (node.restart_agent, 1300)):
        change(V4, V6, mtu=mtu)
        assert node.ip(f"link show {name}")[0]["mtu"] == pod.ip("link show eth0")[0]["mtu"] == mtu
        assert all(node.reaches(address, "-Mdo", f"-s{mtu - 48}") for address in pod.addresses)
        assert node.cni("CHECK", pod).code == 0


@pytest.mark.parametrize(
    "damage",
    [
        "ip link set {link} down",
        "ip link set {link} mtu 1200",
        "ip link set {link} address 02:00:00:00:00:01",
        "ip -4 route flush dev {link}",
        "ip -6 route flush dev {link}",
        "ip addr flush dev {link}",
        "ip neigh flush dev {link} nud permanent",
        "echo 1 > /proc/sys/net/ipv6/conf/all/disable_ipv6",
        "echo 1 > /proc/sys/net/ipv6/conf/{link}/accept_ra",
    ],
)
def test_check_sees_damage_and_repair_mends_it(node, damage):
    node.start_agent(V4, V6)
    pod = node.add_pod()
    node.run("sh", "-c", damage.format(link=node.links().pop()), check=True)
    assert node.cni("CHECK", pod).code == 101
    node.call(node.pods.upkeep.repair)
    assert node.cni("CHECK", pod).code == 0
    assert_connected(node, pod)


@pytest.mark.parametrize("cidrs", [(V4,), (V4, V6)])
def test_repair_leaves_a_sound_pod_alone(node, cidrs, caplog):
    node.start_agent(*cidrs)
    node.add_pod()
    node.call(node.pods.upkeep.repair)
    node.call(node.pods.maintain)
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ("addr del 10.244.1.2/32 dev eth0", "lost 10.244.1.2"),
        ("link set eth0 down", "down in the pod"),
        ("link del eth0", "has no eth0"),
    ],
)
def test_check_names_damage_inside_the_pod(node, damage, cause):
    node.start_agent(V4)
    pod = node.add_pod()
    pod.ip(damage)
    answer = node.cni("CHECK", pod)
    assert answer.code == 101 and cause in answer.message
