"""MultiNetworkPolicy from the object to the packet, with agents and the macvlan plugin."""

import json
from contextlib import contextmanager
from functools import partial
from signal import SIGKILL

import pytest

from control.lab import objects
from control.lab.traffic import Connection, eventually
from dataplane.errors import DataplaneError
from tests.harness import macvlan
from tests.harness.agents import PATIENCE, http_get, restart, status, uninstall
from tests.harness.lab.api_lab import ApiLab
from tests.harness.policy.world import audited
from tests.harness.prerequisites import require_kubernetes, require_reference_plugins
from tests.harness.probes import outcome
from tests.harness.world import PORT, World

BACKENDS = ("ebpf", "netlink")
GUARD = "MultiNetworkPolicy default/guard"
DEFINITIONS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
SERVERS = {"role": "server"}
FRIENDS = [{"podSelector": {"matchLabels": {"role": "friend"}}}]
BOTH_WAYS = {"policyTypes": ["Ingress", "Egress"]}


def join(world, node, name, role):
    pod = world.pod(node, name, labels={"role": role})
    pod.side, pod.spare = macvlan.attach(pod), macvlan.attach(pod, 1, "backup0")
    report(world.lab, pod)
    return pod


def report(lab, pod):
    attached = {"net1": ("default/side", pod.side), "backup0": ("infra/spare", pod.spare)}
    lab.apply(macvlan.annotated(pod, "side, infra/spare@backup0", attached))


@contextmanager
def cluster():
    require_reference_plugins()
    with World(BACKENDS) as world:
        world.servers = [join(world, node, f"server-{node.name}", "server") for node in world.nodes]
        world.friend = join(world, world.n1, "friend", "friend")
        world.stranger = join(world, world.n2, "stranger", "stranger")
        yield world


@pytest.fixture(scope="module")
def world(in_sandbox):
    with cluster() as world:
        yield world


@pytest.fixture
def own_world(in_sandbox):
    with cluster() as world:
        yield world


@pytest.fixture(params=range(2), ids=BACKENDS)
def server(request, world):
    return world.servers[request.param]


@contextmanager
def in_force(world, networks="side", labels=SERVERS, **spec):
    policy = objects.multi_network_policy("guard", networks, labels, **spec)
    world.lab.apply(policy)
    try:
        world.settle()
        yield
    finally:
        world.lab.delete(policy)
        world.settle()


def tcp_and_udp(port, **fields):
    return [{"protocol": protocol, "port": port, **fields} for protocol in ("TCP", "UDP")]


def assert_reaches(client, address, port=PORT):
    for protocol in ("tcp", "udp"):
        assert outcome(client, address, port, protocol, timeout=10) != "dropped"


def assert_dropped(client, address, port=PORT):
    assert {outcome(client, address, port, protocol, timeout=0.1) for protocol in ("tcp", "udp")} == {
        "dropped"
    }


def pings(client, address, seconds):
    return " 1 received" in client.run("ping", "-c1", f"-W{seconds}", address, check=False)


def denied_flows(node, address, port):
    flows = map(json.loads, node.dpctl("flows", "-o", "json").stdout.splitlines())
    return [flow for flow in flows if {"ip": address, "port": port}.items() <= flow["destination"].items()]


def denials(node, mode):
    series = f'dataplane_policy_denials_total{{mode="{mode}",policy="{GUARD}"}} '
    lines = http_get(node, "/metrics")[1].splitlines()
    return sum(float(line.removeprefix(series)) for line in lines if line.startswith(series))


def tables(pod):
    return pod.run("nft", "list tables").splitlines()


@pytest.mark.parametrize("networks", ["side", "default/side", "other, default/side"])
def test_peers_are_known_by_their_reported_addresses(world, networks):
    with in_force(world, networks, ingress=[{"from": FRIENDS}]):
        for server, family in ((server, family) for server in world.servers for family in (4, 6)):
            server.ip(["neighbour flush dev net1"])
            assert_reaches(world.friend, server.side[family])
            assert_dropped(world.stranger, server.side[family])
            assert_reaches(server, world.stranger.side[family])
            assert_reaches(world.stranger, server.spare[family])
            assert_reaches(world.stranger, server.address(family))


def test_a_network_of_another_namespace_needs_its_name(world, server, family):
    with in_force(world, "spare"):
        assert_reaches(world.stranger, server.spare[family])
    with in_force(world, "infra/spare"):
        assert_dropped(world.stranger, server.spare[family])
        assert_reaches(world.stranger, server.side[family])


def test_network_policy_leaves_secondary_interfaces_alone(world, server, family):
    world.lab.apply(policy := objects.network_policy("closed", SERVERS))
    world.settle()
    try:
        assert_dropped(world.stranger, server.address(family))
        assert_reaches(world.stranger, server.side[family])
    finally:
        world.lab.delete(policy)
        world.settle()


def test_wide_ranges_and_ports_written_as_text(world, server, family):
    ports = [*tcp_and_udp(32768, endPort=60999), *tcp_and_udp(str(PORT))]
    with in_force(world, ingress=[{"ports": ports}]):
        for port in (PORT, 32768, 60999):
            assert_reaches(world.stranger, server.side[family], port)
        for port in (32767, 61000):
            assert_dropped(world.stranger, server.side[family], port)


def test_egress_to_a_block_with_an_exception(world, server, family):
    block = {"cidr": {4: "172.30.0.9/24", 6: "fd00:30:1::9/64"}[family]}
    block["except"] = [f"{world.stranger.side[family]}/{32 if family == 4 else 128}"]
    with in_force(world, policyTypes=["Egress"], egress=[{"to": [{"ipBlock": block}]}]):
        assert_reaches(server, world.friend.side[family])
        assert_dropped(server, world.stranger.side[family])
        assert_reaches(world.stranger, server.side[family])


def test_a_change_of_labels_reaches_an_open_connection(world, server, family):
    with Connection(world.friend, server.side[family], PORT) as connection:
        connection.ask()
        with in_force(world, ingress=[{"from": FRIENDS}], **BOTH_WAYS):
            assert connection.ask().server == server.name
            world.friend.labels["role"] = "former"
            try:
                report(world.lab, world.friend)
                world.settle()
                connection.socket.settimeout(0.1)
                with pytest.raises(TimeoutError):
                    connection.ask()
            finally:
                world.friend.labels["role"] = "friend"
                report(world.lab, world.friend)


def test_an_interface_is_filtered_before_multus_reports_it(world, server):
    with in_force(world):
        pod = world.pod(server.node, labels=SERVERS)
        world.lab.apply(macvlan.annotated(pod, '[{"name": "side", "interface": "data0"}]'))
        world.settle()
        for address in macvlan.attach(pod, interface="data0").values():
            assert_dropped(world.stranger, address)
            assert_reaches(pod, world.stranger.side[6 if ":" in address else 4])
        world.remove_pod(pod)
        world.settle()
        assert status(server.node)["problems"] == []


def test_a_denial_is_in_the_flows_and_the_metrics(world, server):
    with in_force(world):
        before = denials(server.node, "enforce")
        assert_dropped(world.stranger, server.side[6], 7)
        flow, *_ = eventually(lambda: denied_flows(server.node, server.side[6], 7))
        assert flow["source"]["ip"] == world.stranger.side[6]
        expected = {"direction": "ingress", "dropReason": "policy_denied", "policy": GUARD}
        assert expected.items() <= flow.items()
        eventually(lambda: denials(server.node, "enforce") > before)


@pytest.mark.long
def test_a_life_of_restarts_flags_and_removal(own_world):
    world = own_world
    ends = [(server, address) for server in world.servers for address in server.side.values()]
    world.lab.apply(objects.multi_network_policy("guard", "side", SERVERS, **BOTH_WAYS))
    world.settle()
    for node in world.nodes:
        node.stop_agent(SIGKILL)
    for _, address in ends:
        assert not pings(world.stranger, address, 0.1)

    restart(world.nodes, "--secondary-icmp-types=8", "--secondary-icmpv6-types=128")
    for _, address in ends:
        assert pings(world.stranger, address, 10)
        assert_dropped(world.stranger, address)

    restart(world.nodes, "--network-policy=audit")
    for _, address in ends:
        assert_reaches(world.stranger, address, 9)
    for server, address in ends:
        flow, *_ = eventually(partial(denied_flows, server.node, address, 9))
        assert (flow["verdict"], flow["audit"], flow["policy"]) == ("forwarded", True, GUARD)

    restart([world.n1], "--network-policy=off")
    world.n2.stop_agent()
    assert [tables(server) for server in world.servers] == [[], ["table inet dataplane_policy"]]
    assert uninstall(world.n2, "--force").returncode == 0
    assert tables(world.servers[1]) == []


def test_a_policy_under_audit_records_beside_one_that_is_enforced(world, server):
    enforced = objects.multi_network_policy("enforced", "infra/spare", SERVERS)
    tried = audited(objects.multi_network_policy("tried", "side", SERVERS, ingress=[{"from": FRIENDS}]))
    opening = audited(objects.multi_network_policy("opening", "infra/spare", SERVERS, ingress=[{}]))
    world.lab.apply(enforced, tried, opening)
    try:
        world.settle()
        for family in world.families:
            assert_dropped(world.stranger, server.spare[family])
            for client in (world.friend, world.stranger):
                assert_reaches(client, server.side[family], 11)
            (flow,) = eventually(partial(denied_flows, server.node, server.side[family], 11))[:1]
            assert (flow["verdict"], flow["audit"], flow["policy"]) == (
                "forwarded",
                True,
                "MultiNetworkPolicy default/tried",
            )
            assert flow["source"]["ip"] == world.stranger.side[family]
    finally:
        world.lab.delete(enforced, tried, opening)


def definition(version):
    example = objects.multi_network_policy("example", "any") | {"apiVersion": f"k8s.cni.cncf.io/{version}"}
    return objects.definition("multi-networkpolicies", example)


def try_to_create(api, path, body):
    """A new kind takes a moment to be served."""
    try:
        return api.request("POST", path, body)
    except DataplaneError as error:
        raise AssertionError(str(error)) from None


@pytest.mark.long
@pytest.mark.usefixtures("in_sandbox")
def test_whichever_version_an_api_server_comes_to_serve():
    require_reference_plugins()
    require_kubernetes()
    with ApiLab(nodes=1, agent_args=["--backend=netlink"]) as lab:
        api = lab.control_plane
        pods = server, friend, stranger = [
            lab.add_pod(lab.nodes[0], role, labels={"role": role})
            for role in ("server", "friend", "stranger")
        ]
        for pod in pods:
            pod.side = macvlan.attach(pod)
            lab.apply(macvlan.annotated(pod, "side", {"net1": ("default/side", pod.side)}))
        policy = objects.multi_network_policy("guard", "side", SERVERS, ingress=[{"from": FRIENDS}])
        for version in ("v1beta1", "v1beta2"):
            api.apply(definition(version))
            path = f"/apis/k8s.cni.cncf.io/{version}/namespaces/default/multi-networkpolicies"
            body = policy | {"apiVersion": f"k8s.cni.cncf.io/{version}"}
            eventually(partial(try_to_create, api, path, body), PATIENCE)
            eventually(lambda: tables(server), PATIENCE)
            for address in server.side.values():
                assert_dropped(stranger, address)
                eventually(partial(pings, friend, address, 1))
            api.delete(definition(version))
            eventually(lambda: not tables(server), PATIENCE)
            eventually(lambda: not api.request("GET", DEFINITIONS)["items"], PATIENCE)
