"""What the runtime asks for in `runtimeConfig`."""

import json
from ipaddress import ip_address

import pytest

from dataplane.cni.capabilities import parse_runtime_config
from dataplane.cni.protocol import CniError
from dataplane.kernel.shaping import RateLimit
from dataplane.state import HostPort, Protocol
from tests.harness.cni.node import RUNTIME_CONFIG, V4, V6

MAPPING = {"hostPort": 8000, "containerPort": 80}
HOST_PORTS = (
    HostPort(None, 8000, 80, Protocol.TCP),
    HostPort(ip_address("127.0.0.1"), 53, 5353, Protocol.UDP),
)


def bucket(namespace, link):
    """The rate and burst of the link's TBF, in bytes, or None."""
    (root,) = json.loads(namespace.run("tc", "-json", "qdisc", "show", "dev", link, "root").stdout)
    return (root["options"]["rate"], root["options"]["burst"]) if root["kind"] == "tbf" else None


def port_of(node):
    (port,) = node.backend.ports.values()
    return port


@pytest.mark.parametrize(
    "config", [None, {}, {"portMappings": None, "bandwidth": None}, {"bandwidth": {"egressBurst": 9}}]
)
def test_nothing_is_asked(config):
    assert parse_runtime_config(config) == ((), None, None)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (None, Protocol.TCP)),
        ({"protocol": "SCTP", "hostIP": "0.0.0.0"}, (ip_address("0.0.0.0"), Protocol.SCTP)),
        ({"protocol": "udp", "hostIp": "FD00:0::1"}, (ip_address("fd00::1"), Protocol.UDP)),
    ],
)
def test_a_mapping_given_twice_counts_once(fields, expected):
    (mapping,) = parse_runtime_config({"portMappings": [MAPPING | fields] * 2}).port_mappings
    assert mapping.parsed() == HostPort(expected[0], 8000, 80, expected[1])


@pytest.mark.parametrize(
    ("given", "kept"), [(0, None), (2**31 - 1, None), (2**32 - 1, None), (2**35, None), (80_000, 80_000)]
)
def test_only_a_meant_burst_is_kept(given, kept):
    config = parse_runtime_config({"bandwidth": {"egressRate": 1_000_000, "egressBurst": given}})
    assert (config.ingress, config.egress) == (None, RateLimit(1_000_000, kept))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ([], "Expected `object | null`"),
        ({"portMappings": {}}, "portMappings"),
        ({"portMappings": [{"hostPort": 80}]}, "containerPort"),
        ({"portMappings": [MAPPING | {"hostPort": 0}]}, "hostPort"),
        ({"portMappings": [MAPPING | {"containerPort": 65536}]}, "containerPort"),
        ({"portMappings": [MAPPING | {"protocol": "icmp"}]}, "'icmp' is none of"),
        ({"portMappings": [MAPPING | {"hostIP": "localhost"}]}, "'localhost' is not an IP address"),
        ({"portMappings": [MAPPING, MAPPING | {"containerPort": 81}]}, "8000/TCP leads to two"),
        ({"bandwidth": {"ingressRate": "1M"}}, "ingressRate"),
        ({"bandwidth": {"ingressRate": 999}}, "ingressRate must be between"),
        ({"bandwidth": {"egressRate": 2**64 - 1}}, "egressRate must be between"),
        ({"bandwidth": {"egressRate": 8000, "egressBurst": -1}}, "egressBurst"),
    ],
)
def test_bad_wishes_name_the_cause(config, cause):
    with pytest.raises(CniError) as raised:
        parse_runtime_config(config)
    assert raised.value.code == 7 and cause in str(raised.value)


def test_a_refused_add_leaves_nothing_and_its_del_succeeds(node):
    node.start_agent(V4)
    pod, config = node.new_pod(), {"runtimeConfig": {"portMappings": [MAPPING | {"hostPort": -1}]}}
    assert node.cni("ADD", pod, config=config).code == 7
    assert (node.links(), pod.links(), node.backend.ports) == (set(), set(), {})
    assert node.cni("DEL", pod, config=config).code == 0


def test_wishes_reach_the_backend_and_the_links_and_outlive_the_agent(node):
    node.start_agent(V4, V6)
    pod = node.add_pod(config={"runtimeConfig": RUNTIME_CONFIG})
    port = port_of(node)
    assert (port.host_ports, port.shaped) == (HOST_PORTS, True)
    assert (bucket(node, port.name), bucket(pod, "eth0")) == ((1_000_000, 50_000), (100_000, 5000))
    node.restart_agent(V4, V6)
    assert port_of(node) == port


def test_a_limit_on_egress_alone_leaves_the_fast_path_open(node):
    node.start_agent(V4)
    node.add_pod(config={"runtimeConfig": {"bandwidth": {"egressRate": 1_000_000}}})
    assert not port_of(node).shaped and bucket(node, port_of(node).name) is None


@pytest.mark.parametrize("rate", [1000, 10**11, 10**15])
def test_extreme_rates_pass_a_full_frame(node, rate):
    node.start_agent(V4)
    pod = node.add_pod(config={"runtimeConfig": {"bandwidth": {"ingressRate": rate, "egressRate": rate}}})
    assert bucket(node, port_of(node).name)[0] == bucket(pod, "eth0")[0] == rate // 8
    assert node.reaches(pod.addresses[0], "-s1472", "-Mdo")
    assert node.cni("CHECK", pod).code == 0


def test_the_burst_follows_the_mtu(node):
    node.start_agent(V4)
    pod = node.add_pod(config={"runtimeConfig": {"bandwidth": {"ingressRate": 80_000, "egressRate": 80_000}}})
    node.configure(V4, mtu=9000)
    assert node.reaches(pod.addresses[0], "-s8972", "-Mdo")


@pytest.mark.parametrize(
    "damage",
    ["del dev {} root", "replace dev {} root pfifo", "change dev {} root tbf rate 1gbit burst 1m limit 1m"],
)
def test_repair_puts_the_limit_back(node, damage):
    node.start_agent(V4)
    pod = node.add_pod(config={"runtimeConfig": RUNTIME_CONFIG})
    link = port_of(node).name
    assert node.run("tc", "qdisc", *damage.format(link).split()).returncode == 0
    assert "bandwidth limit" in node.cni("CHECK", pod).message
    node.call(node.pods.upkeep.repair)
    assert bucket(node, link) == (1_000_000, 50_000)
    assert node.cni("CHECK", pod).code == 0


@pytest.mark.parametrize(("good", "bad"), [('"UDP"', '"GRE"'), ("127.0.0.1", "127.0.0"), ("8000000", "0")])
def test_damaged_wishes_in_the_state_file_are_not_believed(node, good, bad):
    node.start_agent(V4)
    node.add_pod(config={"runtimeConfig": RUNTIME_CONFIG})
    file = node.state_dir / "ipam.json"
    node.restart_agent(V4)
    file.write_text(file.read_text().replace(good, bad))
    node.restart_agent(V4)
    (port,) = node.backend.ports.values()
    assert (port.host_ports, port.shaped) == (HOST_PORTS, True)
