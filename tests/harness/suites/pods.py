"""Pods, nodes and the outside reach each other."""

from ipaddress import ip_network

import pytest
from scapy.layers.inet import UDP

from control.lab.traffic import Connection, EchoServer, ask
from tests.harness.probes import SILENCE, capture, counted, ip_header, nft_table, outcome, send_raw
from tests.harness.world import PORT, is_address_of, query


@pytest.mark.parametrize("server", ["neighbour", "remote", "third", "n1"])
def test_a_pod_keeps_its_address(world, family, protocol, server):
    answer = ask(world.client, getattr(world, server).address(family), PORT, protocol)
    assert (answer.server, answer.source) == (server, world.client.address(family))


def test_a_pod_reaches_another_node_under_its_own_address_unless_that_is_tunnelled(world, family, protocol):
    answer = ask(world.client, world.n2.address(family), PORT, protocol)
    assert (answer.server, answer.source) == (
        "n2",
        (world.n1 if world.tunnelled else world.client).address(family),
    )


@pytest.mark.parametrize("server", ["client", "remote"])
def test_a_node_reaches_pods(world, family, protocol, server):
    answer = ask(world.n1, getattr(world, server).address(family), PORT, protocol)
    assert answer.server == server
    assert is_address_of(world.n1, answer.source)


def test_a_socket_bound_to_the_nodes_address_reaches_remote_pods(world, family):
    world.n1.run("ping", "-c1", "-W2", "-I", world.n1.address(family), world.remote.address(family))
    assert "1 received" in world.n2.run(
        "ping", "-c1", "-I", world.n2.address(family), world.client.address(family)
    )


def test_traffic_to_the_outside_is_masqueraded(world, family, protocol):
    for address in (world.internet[family], world.outside.address(family)):
        answer = ask(world.client, address, PORT, protocol)
        assert (answer.server, answer.source) == ("outside", world.n1.address(family))


def test_the_nodes_own_traffic_is_untouched(world, family, protocol):
    for client, server in ((world.n1, world.outside), (world.outside, world.n1), (world.n1, world.n2)):
        # On a port of its own, since a clash with a translated flow would rightly move the source port.
        with (
            EchoServer(server, 8081),
            Connection(client, server.address(family), 8081, protocol) as connection,
        ):
            assert connection.ask()[:3] == (server.name, client.address(family), connection.source_port)


@pytest.mark.parametrize("target", ["neighbour", "remote", "n1", "n2", "outside"])
def test_ping(world, family, target):
    address = getattr(world, target).address(family)
    ping = ("ping", "-c2", "-i0.01", "-W2", "-s3000", "-Mwant", address)
    # No router may cut up an IPv6 reply, so the first can be what teaches its sender the pod's MTU.
    assert any("2 received" in world.client.run(*ping) for _ in range(2))


def test_a_closed_port_is_refused(world, family, protocol):
    for host in (world.neighbour, world.remote, world.n1, world.outside):
        assert outcome(world.client, host.address(family), 9, protocol, timeout=2) == "refused"


def test_a_pod_cannot_send_with_anothers_address(world, family):
    def is_probe(packet):
        return UDP in packet and packet[UDP].dport == 7

    with Connection(world.neighbour, world.remote.address(family), PORT, "udp") as open_flow:
        open_flow.ask()
        for target in (world.remote, world.outside, world.n2):
            with capture(target, "dpwg" if world.encrypted and target is world.n2 else "eth0") as arriving:
                for source in (world.neighbour, world.third, world.n1, world.client):
                    header = ip_header(source.address(family), target.address(family))
                    send_raw(world.client, header / UDP(sport=7, dport=7) / source.name)
                assert bytes(arriving.next(is_probe)[UDP].payload) == b"client"
        header = ip_header(world.neighbour.address(family), world.remote.address(family))
        send_raw(world.client, header / UDP(sport=open_flow.source_port, dport=PORT) / "forged")
        assert open_flow.ask(b"real").payload == b"real"


def test_an_unassigned_pod_address_does_not_leave_the_cluster(world, family):
    nobody = str(ip_network(world.n1.pod_cidr(family))[200])
    with capture(world.outside) as arriving:
        for host in (world.client, world.remote):
            send_raw(host, ip_header(host.address(family), nobody) / UDP(dport=7))
        assert arriving.next(lambda packet: getattr(packet, "dst", None) == nobody, SILENCE) is None


def test_the_nodes_rules_apply_to_traffic_that_leaves_the_cluster(world, family, protocol):
    ip, made_up = ("ip", "203.0.113.99") if family == 4 else ("ip6", "2001:db8::99")
    rules = f"""
        chain translate {{ type nat hook prerouting priority dstnat
            {ip} daddr {made_up} dnat {ip} to {world.outside.address(family)}
        }}
        chain guard {{ type filter hook forward priority 0
            {ip} daddr {world.internet[family]} drop
        }}"""
    with nft_table(world.n1, rules):
        answer = ask(world.client, made_up, PORT, protocol)
        assert (answer.server, answer.source) == ("outside", world.n1.address(family))
        assert outcome(world.client, world.internet[family], PORT, protocol) == "dropped"


def test_traffic_between_pods_enters_netfilter_only_on_the_fallback(world, family, protocol):
    service = world.service(world.neighbour, world.remote)
    rules = f"""
        counter seen {{}}
        chain early {{ type filter hook prerouting priority -500
            th dport {{ 80, {PORT} }} counter name seen
            th sport {{ 80, {PORT} }} counter name seen
        }}"""
    with nft_table(world.n1, rules), nft_table(world.n2, rules):
        for _ in range(10):
            ask(world.client, service.ips[family], 80, protocol)
        ask(world.client, world.neighbour.address(family), PORT, protocol)
        ask(world.client, world.remote.address(family), PORT, protocol)
        for node in (world.n1, world.n2):
            assert (counted(node, "seen") == 0) == (query(node, "status")["backend"] == "ebpf")


def test_a_pod_works_the_moment_it_is_added(world, family):
    pod = world.pod(world.n2)
    assert ask(world.client, pod.address(family), PORT, "udp").server == pod.name
    assert ask(pod, world.internet[family], PORT, "udp").server == "outside"
    world.remove_pod(pod)
