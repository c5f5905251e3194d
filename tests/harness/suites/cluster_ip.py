"""ClusterIPs, and how a Service's endpoints are chosen."""

import socket

import pytest
from scapy.layers.inet import TCP

from control.lab.traffic import Connection, EchoServer, ask
from tests.harness.probes import SILENCE, capture, ip_header, nft_table, outcome, send_raw, servers
from tests.harness.world import PORT, endpoint, is_address_of, query


def test_connections_spread_over_the_backends(world, family, protocol):
    service = world.service(world.neighbour, world.remote, world.third)
    for client in (world.client, world.n1):
        assert servers(client, service.ips[family], 80, protocol) == {"neighbour", "remote", "third"}


@pytest.mark.parametrize("backend", ["neighbour", "remote", "n1"])
def test_the_backend_sees_the_pod(world, family, protocol, backend):
    service = world.service(getattr(world, backend))
    answer = ask(world.client, service.ips[family], 80, protocol)
    assert (answer.server, answer.source) == (backend, world.client.address(family))


@pytest.mark.parametrize("backend", ["client", "neighbour", "remote", "n1", "n2", "outside"])
def test_every_client_reaches_every_kind_of_backend(world, family, protocol, backend):
    service = world.service(getattr(world, backend))
    clients = [world.client, world.n1, world.remote, world.n2, world.outside]
    assert [ask(client, service.ips[family], 80, protocol).server for client in clients] == [backend] * 5


def test_a_pod_reaches_itself(world, family, protocol):
    service = world.service(world.client)
    assert is_address_of(world.n1, ask(world.client, service.ips[family], 80, protocol).source)


def test_without_endpoints_it_is_refused(world, family, protocol):
    for service in (world.service(), world.service(endpoint(world.remote, ready=False, serving=False))):
        for client in (world.client, world.n1):
            assert outcome(client, service.ips[family], 80, protocol, timeout=2) == "refused"


def test_a_port_that_it_lacks_is_refused_and_leaves_no_node(world, family, protocol):
    address = world.service(world.remote).ips[family]
    with capture(world.outside) as tap:
        for client in (world.client, world.n1):
            assert outcome(client, address, 81, protocol) == "refused"
        assert tap.next(lambda packet: getattr(packet, "dst", None) == address, 0.05) is None
    assert outcome(world.outside, address, 81, protocol) == "refused"


def test_terminating_endpoints_serve_only_when_none_is_ready(world, family):
    draining = endpoint(world.remote, ready=False, serving=True, terminating=True)
    service = world.service(draining, world.third)
    assert servers(world.client, service.ips[family], 80) == {"third"}
    world.set_endpoints(
        service, draining, endpoint(world.third, ready=False, serving=False, terminating=True)
    )
    assert servers(world.client, service.ips[family], 80) == {"remote"}


def test_internal_traffic_policy_local(world, family, protocol):
    service = world.service(world.neighbour, world.remote, internalTrafficPolicy="Local")
    assert servers(world.client, service.ips[family], 80, protocol) == {"neighbour"}
    assert servers(world.n2, service.ips[family], 80, protocol) == {"remote"}
    assert outcome(world.third, service.ips[family], 80, protocol) == "dropped"


def test_hints_keep_traffic_close(world, family):
    def for_node(name):
        return {"forNodes": [{"name": name}]}

    service = world.service(endpoint(world.remote, for_node("n1")), endpoint(world.neighbour, for_node("n2")))
    assert servers(world.client, service.ips[family], 80) == {"remote"}
    assert servers(world.third, service.ips[family], 80) == {"remote", "neighbour"}


def test_one_port_number_under_two_protocols(world, family):
    targets = [
        {"name": "tcp", "protocol": "TCP", "port": PORT},
        {"name": "udp", "protocol": "UDP", "port": 9090},
    ]
    with EchoServer(world.remote, 9090, "other port"):
        service = world.service(world.remote, target_ports=targets)
        assert ask(world.client, service.ips[family], 80, "tcp").server == "remote"
        assert ask(world.client, service.ips[family], 80, "udp").server == "other port"


def test_edits_take_effect(world, family):
    service = world.service(world.remote)
    world.edit(service, type="ClusterIP", externalIPs=[], ports=[{"name": "tcp", "port": 81}])
    assert ask(world.client, service.ips[family], 81).server == "remote"
    assert outcome(world.client, service.ips[family], 80) != "remote"
    assert outcome(world.outside, world.n1.address(family), service.node_port, timeout=2) == "refused"
    assert outcome(world.outside, service.external_ips[family], 81) != "remote"
    world.withdraw_services()
    world.settle()
    assert [entry for entry in query(world.n1, "services") if entry["name"] == service.name] == []


def test_an_open_tcp_connection_outlives_its_endpoint_and_its_service(world, family):
    service = world.service(world.remote)
    with Connection(world.client, service.ips[family], 80) as connection:
        connection.ask()
        world.set_endpoints(service, world.third)
        assert connection.ask().server == "remote"
        assert ask(world.client, service.ips[family], 80).server == "third"
        world.set_endpoints(service)
        assert connection.ask().server == "remote"
        world.withdraw_services()
        world.settle()
        assert connection.ask().server == "remote"


@pytest.mark.parametrize("client", ["client", "n1", "outside"])
def test_a_udp_flow_follows_the_endpoints(world, family, client):
    service = world.service()
    with Connection(getattr(world, client), service.ips[family], 80, "udp", timeout=SILENCE) as flow:
        with pytest.raises((ConnectionRefusedError, TimeoutError, PermissionError)):
            flow.ask()
        flow.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)  # a rule's refusal follows its EPERM
        flow.socket.settimeout(2)
        world.set_endpoints(service, world.remote)
        assert flow.ask().server == "remote"
        world.set_endpoints(service, world.remote, world.third, world.neighbour)
        assert {flow.ask().server for _ in range(10)} == {"remote"}
        world.set_endpoints(service, world.third)
        assert flow.ask().server == "third"


def test_a_udp_flow_that_began_before_its_service_starts_to_work(world, family):
    service = world.service(world.remote)
    ports = service.manifest["spec"]["ports"]
    with Connection(world.client, service.external_ips[family], 81, "udp") as flow:
        with nft_table(
            world.outside, "chain c { type filter hook prerouting priority 0; udp dport 81 drop; }"
        ):
            flow.socket.send(b"too early")
        world.edit(service, ports=[{**port, "port": 81} for port in ports])
        assert flow.ask().server == "remote"


def test_flows_that_share_ports_get_their_own_replies(world, family, protocol):
    first, second = world.service(world.remote), world.service(world.remote)
    targets = [(first.ips[family], 80), (second.ips[family], 80), (world.remote.address(family), PORT)]
    for client in (world.client, world.n1):
        flows = [
            Connection(client, *target, protocol, source_port=first.node_port - 10000) for target in targets
        ]
        for _ in range(2):
            assert [flow.ask(bytes([n])).payload for n, flow in enumerate(flows)] == [b"\0", b"\1", b"\2"]
        for flow in flows:
            flow.close()


def test_a_packet_from_mid_connection_picks_no_backend(world, family):
    service = world.service(world.remote)
    with capture(world.remote) as arriving:
        header = ip_header(world.client.address(family), service.ips[family])
        send_raw(world.client, header / TCP(sport=4001, dport=80, flags="PA", seq=5, ack=7) / "late")
        send_raw(world.client, header / TCP(sport=4002, dport=80, flags="S"))
        assert arriving.next(lambda packet: TCP in packet and packet[TCP].dport == PORT)[TCP].sport == 4002


def test_a_rule_inside_the_pod_sees_the_services_address(world, family):
    service = world.service(world.remote)
    match = f"{'ip' if family == 4 else 'ip6'} daddr {service.ips[family]} tcp dport 80"
    with nft_table(
        world.client, f"chain sidecar {{ type nat hook output priority -100; {match} redirect to {PORT}; }}"
    ):
        assert ask(world.client, service.ips[family], 80).server == "client"


def test_dpctl_shows_what_is_programmed(world):
    service = world.service(world.remote, sessionAffinity="ClientIP", loadBalancerSourceRanges=["10.0.0.0/8"])
    shown = [entry for entry in world.n1.dpctl_json("services") if entry["name"] == service.name]
    assert {entry["type"] for entry in shown} == {"ClusterIP", "NodePort", "ExternalIP", "LoadBalancer"}
    assert {
        "namespace": "default",
        "name": service.name,
        "type": "LoadBalancer",
        "address": service.balancer_ips[4],
        "port": 80,
        "protocol": "UDP",
        "backends": [{"address": world.remote.address(4), "port": PORT}],
        "externalBackends": None,
        "affinitySeconds": 10800,
        "sourceRanges": ["10.0.0.0/8"],
    } in shown
    assert [(pod["name"], pod["programmed"]) for pod in world.n1.dpctl_json("pods")] == [
        ("client", True),
        ("neighbour", True),
    ]
    paths = {
        node["name"]: {route["path"] for route in node["routes"]} for node in world.n1.dpctl_json("nodes")
    }
    far = {"wireguard" if world.encrypted else "vxlan" if world.tunnelled else "direct"}
    assert paths == {"n1": {"local"}, "n2": far, "n3": far}
    status = world.n1.dpctl_json("status")
    assert (status["node"], status["ready"], status["problems"]) == ("n1", True, [])
    assert status["mtu"] == (1440 if world.encrypted else 1450)
