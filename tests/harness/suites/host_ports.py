"""Host ports, which the runtime asks for through the CNI capability `portMappings`."""

from contextlib import contextmanager
from signal import SIGKILL

from control.lab.traffic import Connection, ask
from tests.harness.probes import outcome
from tests.harness.world import PORT, World, is_address_of

EVERYWHERE, ON_ONE_ADDRESS, ON_LOCALHOST, ON_IPV4, TCP_ONLY, ELSEWHERE = range(7001, 7007)


def mappings(host_port, host_address="", protocols=("tcp", "udp")):
    return [
        {"hostPort": host_port, "containerPort": PORT, "protocol": protocol, "hostIP": host_address}
        for protocol in protocols
    ]


@contextmanager
def exposed_pod(world, listed):
    pod = world.pod(world.n1, capabilities={"portMappings": listed})
    try:
        yield pod
    finally:
        world.remove_pod(pod)


def test_every_client_reaches_a_host_port(world):
    with exposed_pod(world, mappings(EVERYWHERE)) as pod:
        clients = [world.outside, world.n1, world.n2, world.client, world.remote, pod]
        for protocol in ("tcp", "udp"):
            assert ask(world.n1, "127.0.0.1", EVERYWHERE, protocol).server == pod.name
            for family in world.families:
                target = (world.n1.address(family), EVERYWHERE, protocol)
                assert [ask(client, *target).server for client in clients] == [pod.name] * len(clients)
                assert ask(world.outside, *target).source == world.outside.address(family)
                assert ask(world.client, *target).source == world.client.address(family)
                assert is_address_of(world.n1, ask(pod, *target).source)


def test_a_host_port_opens_only_where_it_was_asked_for(world):
    ipv4, ipv6 = world.n1.address(4), world.n1.address(6)
    listed = [
        *mappings(ON_ONE_ADDRESS, ipv6),
        *mappings(ON_LOCALHOST, "127.0.0.1"),
        *mappings(ON_IPV4, "0.0.0.0"),
        *mappings(TCP_ONLY, protocols=["tcp"]),
        *mappings(ELSEWHERE, world.internet[4]),
    ]
    with exposed_pod(world, listed) as pod:
        expected = {
            (world.outside, ipv6, ON_ONE_ADDRESS): pod.name,
            (world.outside, ipv4, ON_ONE_ADDRESS): "refused",
            (world.n1, "127.0.0.1", ON_ONE_ADDRESS): "refused",
            (world.n1, "127.0.0.1", ON_LOCALHOST): pod.name,
            (world.n1, "127.0.0.1", ON_LOCALHOST, "udp"): pod.name,
            (world.outside, ipv4, ON_LOCALHOST): "refused",
            (world.client, ipv4, ON_LOCALHOST): "refused",
            (world.outside, ipv4, ON_IPV4): pod.name,
            (world.outside, ipv6, ON_IPV4): "refused",
            (world.outside, ipv4, TCP_ONLY): pod.name,
            (world.n1, ipv4, TCP_ONLY, "udp"): "refused",
            (world.outside, world.n2.address(4), TCP_ONLY): "refused",
            (world.client, world.internet[4], ELSEWHERE): "refused",
        }
        assert {probe: outcome(*probe, timeout=2) for probe in expected} == expected


def test_del_closes_the_port_and_the_next_pod_gets_its_udp_flows(world, family):
    target = (world.n1.address(family), EVERYWHERE)
    with Connection(world.outside, *target, "udp") as flow:
        with exposed_pod(world, mappings(EVERYWHERE)) as first:
            assert flow.ask().server == first.name
        for client in (world.outside, world.n1, world.client):
            assert outcome(client, *target, timeout=2) == "refused"
        with exposed_pod(world, mappings(EVERYWHERE)) as second:
            assert flow.ask().server == second.name


def test_host_ports_outlive_the_agent(backend):
    with World((backend,) * 2) as world:
        kept = world.pod(world.n1, capabilities={"portMappings": mappings(EVERYWHERE)})
        gone = world.pod(world.n1, capabilities={"portMappings": mappings(TCP_ONLY)})
        probes = [
            (world.outside, world.n1.address(6)),
            (world.client, world.n1.address(4)),
            (world.n1, "127.0.0.1"),
        ]
        with Connection(*probes[0], EVERYWHERE) as connection:
            before = connection.ask()
            world.n1.stop_agent(SIGKILL)
            world.remove_pod(gone)
            assert [ask(*probe, EVERYWHERE).server for probe in probes] == [kept.name] * 3
            world.n1.start_agent()
            assert connection.ask() == before
        assert [ask(*probe, EVERYWHERE).server for probe in probes] == [kept.name] * 3
        assert [outcome(*probe, TCP_ONLY, timeout=2) for probe in probes] == ["refused"] * 3
