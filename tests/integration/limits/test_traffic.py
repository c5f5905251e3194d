"""Passing the limits of what packets fill."""

import socket
from contextlib import ExitStack, suppress

import dns.message
import pytest

from control.dpctl.client import ask_agent
from control.lab import objects
from control.lab.traffic import Connection, EchoServer, ask, eventually
from dataplane.ebpf import dump
from dataplane.limits import LIMIT_RANGES
from tests.harness.agents import PATIENCE, restart, status
from tests.harness.probes import servers
from tests.harness.small_limits import LIMITS, applied, check_full, check_still_works, metric, told
from tests.harness.steady import steady_traffic, translated_paths, untranslated_paths
from tests.harness.vanishing import check_flows_go
from tests.harness.world import PORT, SERVICE_PORT

pytestmark = pytest.mark.long


def send_datagrams(host, address, ports):
    with host.socket(4, socket.SOCK_DGRAM) as sender:
        for port in ports:
            sender.sendto(b"?", (address, port))


def dial_until_dropped(stack, client, address):
    held = []
    with suppress(TimeoutError):
        while len(held) <= 512:
            held.append(stack.enter_context(Connection(client, address, PORT, timeout=0.9)))
    return held


def test_one_client_leaves_room_and_several_fill_the_flow_table(world):
    def flows():
        return metric(world.n1, "map_entries", map="flows")

    eventually(lambda: flows() < 128, PATIENCE)
    of_earlier_tests = flows()
    with ExitStack() as stack:
        held = dial_until_dropped(stack, world.client, world.remote.address(4))
        assert 384 - of_earlier_tests < len(held) <= 460
        assert told(world.n1, "more than its share").startswith(world.client.address(4))
        assert ask(world.neighbour, world.internet[6], PORT).server == "outside"
        assert ask(world.outside, world.n1.address(4), world.fitting.node_port).server == "remote"

        for client in (world.neighbour, world.remote, world.n2):
            for family in world.families:
                held += dial_until_dropped(stack, client, world.client.address(family))
        assert "raise --max-flows" in told(world.n1, "the BPF map flows is full at 512 entries")
        assert metric(world.n1, "limit_overflows_total", limit="flows") >= 1
        assert metric(world.n1, "drops_total", reason="flow_table_full") >= 1
        assert {connection.ask().server for connection in held} == {"remote", "client"}
        assert ask(world.n1, world.client.address(4), PORT).server == "client"  # as the kubelet's probes do


def test_the_flows_of_clients_that_vanish_go_two_minutes_after_their_server_closes(world):
    node_port = world.service(world.neighbour, target_ports=[PORT + 1], externalIPs=[]).node_port
    addresses = [*world.n1.addresses.values()] * 20
    check_flows_go(world.n1, world.outside, world.neighbour, PORT + 1, addresses, node_port)


def test_clients_past_the_affinities_are_served_without(world):
    service = world.service(world.neighbour, world.remote, sessionAffinity="ClientIP")
    for client in (world.client, world.remote):
        assert len(servers(client, service.ips[4], SERVICE_PORT, connections=20)) == 1
    for client in (world.client, world.n1, world.remote, world.n2):
        for address in service.ips.values():
            assert servers(client, address, SERVICE_PORT, connections=3) <= {"neighbour", "remote"}
    assert "raise --limit netlink_affinities=2" in told(world.n2, "too many clients have an affinity")
    assert metric(world.n2, "limit_overflows_total", limit="netlink_affinities") >= 1
    assert len(list(dump.entries(world.n1.bpffs_dir, "affinities"))) <= 2
    restart([world.n2], "--limit=netlink_affinities=1")  # those that it holds do not all fit


def test_affinities_outlive_a_change_of_their_limit(world):
    restart([world.n1], "--limit=affinities=4096")
    service = world.service(world.neighbour, world.remote, sessionAffinity="ClientIP")
    for address in service.ips.values():
        ask(world.client, address, SERVICE_PORT)
    before = dict(map(str, entry) for entry in dump.entries(world.n1.bpffs_dir, "affinities"))
    restart([world.n1], "--limit=affinities=8192")
    assert dict(map(str, entry) for entry in dump.entries(world.n1.bpffs_dir, "affinities")) == before != {}
    restart([world.n1])


def test_traffic_past_the_counters_is_still_in_the_sum(world):
    def counted():
        return metric(world.n1, "flows_total", protocol="UDP") + metric(
            world.n1, "flows_total", protocol="other"
        )

    def ask_each_port():
        assert {flow.ask().server for flow in flows} == {"remote"}

    ports = [{"name": f"p{port}", "protocol": "UDP", "port": port} for port in range(1, 31)]
    behind = objects.endpoint_slice(
        "wide", 4, [world.remote.address(4)], [{**port, "port": PORT} for port in ports]
    )
    with applied(world, objects.service("wide", ["10.96.9.1"], ports), behind), ExitStack() as stack:
        world.settle()
        before = counted()
        flows = [stack.enter_context(Connection(world.client, "10.96.9.1", p["port"], "udp")) for p in ports]
        ask_each_port()
        eventually(lambda: counted() >= before + len(ports))
        check_full(world.n1, "traffic", "--limit traffic", ask_each_port)
        check_still_works(world)
    eventually(lambda: metric(world.n1, "map_entries", map="traffic") < 24)


def test_drops_past_the_rate_are_counted_but_not_recorded(world):
    rule = objects.network_policy("closed", policyTypes=["Ingress"])
    with applied(world, rule):
        world.settle()
        for node, pod in ((world.n1, world.client), (world.n2, world.remote)):
            sender = world.n2 if node is world.n1 else world.n1
            before = metric(node, "drops_total", reason="policy_denied")
            send_datagrams(sender, pod.address(4), range(1000, 1100))
            eventually(lambda: metric(node, "drops_total", reason="policy_denied") == before + 100)  # noqa: B023
            assert metric(node, "flow_events_lost_total", cause="rate_limit") >= 50
            eventually(lambda: len(ask_agent(node.state_dir, "recent-flows")) == 3)  # noqa: B023


def test_traffic_needs_none_of_the_limits_of_records_and_names(world):
    needed = {*LIMITS, "request_seconds", "manifest_aliases", "http_connections", "dpctl_connections"}
    least = [f"--limit={name}={limit.least}" for name, limit in LIMIT_RANGES.items() if name not in needed]
    with steady_traffic(untranslated_paths(world) + translated_paths(world, world.fitting), dialled=()):
        restart(world.nodes, *least, f"--dns-server={world.remote.address(4)}")
    assert [status(node)["backend"] for node in world.nodes] == ["ebpf", "netlink"]
    with EchoServer(world.remote, 53):
        for number in range(20):
            query = dns.message.make_query(f"name-{number}.example.", "A").to_wire()
            assert ask(world.client, world.remote.address(4), 53, "udp", query).payload == query
    assert len(ask(world.client, world.neighbour.address(4), PORT, "udp", bytes(4000)).payload) == 4000
    assert not any("Traceback" in node.agent_log() for node in world.nodes)
