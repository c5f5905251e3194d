"""The node's pod CIDRs change under running pods."""

from ipaddress import ip_network

import pytest

from tests.harness.cni.node import V4, V6, lose_state

pytestmark = pytest.mark.long

NEW = "10.244.0.0/24", "fd00:10:244:9::/64"
GATEWAYS, ADDED = ["10.244.0.1", "fd00:10:244:9::1"], ["10.244.0.2", "fd00:10:244:9::2"]


def renumber(node, *others_cidrs):
    for attachment in node.call(node.pods.renumbering.stranded):
        node.call(node.pods.renumbering.renumber, attachment, list(map(ip_network, others_cidrs)))


def sources(pod):
    return [pod.ip(f"route get {far}")[0]["prefsrc"] for far in ("203.0.113.1", "2001:db8::1")]


def addresses(namespace):
    found = (each for link in namespace.ip("address") for each in link["addr_info"])
    return {each["local"] for each in found if each["scope"] == "global"}


@pytest.fixture
def pod(node):
    node.start_agent(V4, V6)
    made = node.add_pod()
    node.configure(*NEW)
    renumber(node)
    return made


def test_a_pod_sends_from_new_addresses_and_keeps_its_old_ones(node, pod):
    for _ in range(2):
        assert sources(pod) == ADDED
        assert all(map(node.reaches, [*pod.addresses, *ADDED]))
        assert all(map(pod.reaches, GATEWAYS))
        assert "no longer has" in node.cni("CHECK", pod).message
        node.restart_agent(*NEW)
        renumber(node)
    assert node.add_pod().addresses == ["10.244.0.3", "fd00:10:244:9::3"]
    assert len(node.call(node.pods.renumbering.stranded)) == 1
    assert node.cni("DEL", pod).code == 0
    assert node.call(node.pods.renumbering.stranded) == []


def test_old_addresses_go_when_another_node_gets_them(node, pod):
    renumber(node, V4, V6)
    assert (addresses(pod), addresses(node)) == (set(ADDED), set(GATEWAYS))
    assert {route["dst"] for family in "46" for route in node.ip(f"-{family} route show proto 219")} == set(
        ADDED
    )
    assert [list(map(str, port.addresses)) for port in node.backend.ports.values()] == [ADDED]
    assert all(map(pod.reaches, GATEWAYS))
    node.restart_agent(*NEW)
    assert len(node.call(node.pods.renumbering.stranded)) == 1


def test_all_is_as_before_when_the_cidrs_come_back(node, pod):
    node.configure(V4, V6)
    renumber(node)
    assert (sources(pod), addresses(pod)) == (pod.addresses, set(pod.addresses))
    assert (node.call(node.pods.renumbering.stranded), node.cni("CHECK", pod).code) == ([], 0)
    assert all(map(node.reaches, pod.addresses))


@pytest.mark.parametrize("cidrs", [("10.244.0.0/23",), (V4, V6)])
def test_a_wider_cidr_or_a_second_family_strands_nobody(node, cidrs):
    node.start_agent(V4)
    node.add_pod()
    node.configure(*cidrs)
    assert node.call(node.pods.renumbering.stranded) == []


def lose_records(node, loss, *cidrs):
    if loss != "nothing":
        lose_state(node, aliases=loss == "file and aliases")
    node.restart_agent(*cidrs)


@pytest.mark.parametrize(
    ("wrong", "loss"), [(NEW, "nothing"), (NEW, "file"), (NEW[:1], "nothing"), (NEW[1:], "file")]
)
def test_a_pod_gets_its_addresses_back_when_a_wrong_cidr_is_corrected(node, wrong, loss):
    node.start_agent(V4, V6)
    departed, pod = node.add_pod(), node.add_pod()
    assert node.cni("DEL", departed).code == 0
    node.configure(*wrong)
    renumber(node, V4, V6)
    assert addresses(pod).isdisjoint(pod.addresses)
    lose_records(node, loss, V4, V6)
    newcomers = [address for _ in range(2) for address in node.add_pod().addresses]
    assert set(newcomers).isdisjoint(pod.addresses)
    renumber(node, *NEW)
    assert (sources(pod), addresses(pod)) == (pod.addresses, set(pod.addresses))
    assert (node.call(node.pods.renumbering.stranded), node.cni("CHECK", pod).code) == ([], 0)
    assert all(map(node.reaches, pod.addresses))
    assert [len(pod.ip(f"-{family} route show default")) for family in "46"] == [1, 1]


@pytest.mark.parametrize("loss", ["file", "file and aliases"])
def test_a_rebuilt_pod_keeps_the_addresses_that_the_kubelet_probes(node, loss):
    later = "10.244.0.0/24", "fd00:10:244:0::/64"  # they sort before the first
    node.start_agent(V4, V6)
    pod = node.add_pod()
    node.configure(*later)
    renumber(node)
    before = addresses(pod), sources(pod)
    lose_records(node, loss, *later)
    renumber(node)
    assert (addresses(pod), sources(pod)) == before
    assert all(map(node.reaches, pod.addresses))
