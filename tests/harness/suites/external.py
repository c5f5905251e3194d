"""NodePorts, external IPs and load balancers."""

import time

import pytest

from control.lab.traffic import ask
from tests.harness.probes import outcome, servers
from tests.harness.world import endpoint, is_address_of


@pytest.mark.parametrize("backend", ["client", "neighbour", "remote", "n1", "n2"])
def test_every_client_reaches_every_kind_of_backend(world, frontend, backend):
    service = world.service(getattr(world, backend))
    for protocol in ("tcp", "udp"):
        clients = [world.outside, world.client, world.n1, world.remote, world.n2, world.third]
        assert [ask(client, *frontend(service), protocol).server for client in clients] == [backend] * 6


def test_a_remote_backend_sees_the_node(world, frontend, protocol):
    service = world.service(world.remote)
    assert is_address_of(world.n1, ask(world.outside, *frontend(service), protocol).source)


def test_connections_from_outside_spread(world, frontend, protocol):
    service = world.service(world.neighbour, world.remote, world.third)
    assert servers(world.outside, *frontend(service), protocol) == {"neighbour", "remote", "third"}


def test_without_endpoints_it_is_refused(world, frontend, protocol):
    for policy in ("Cluster", "Local"):
        service = world.service(externalTrafficPolicy=policy)
        for client in (world.outside, world.client, world.n1):
            assert outcome(client, *frontend(service), protocol, timeout=2) == "refused"


def test_local_policy_keeps_the_clients_address_and_node(world, family, frontend, protocol):
    service = world.service(world.neighbour, world.remote, externalTrafficPolicy="Local")
    assert servers(world.outside, *frontend(service), protocol) == {"neighbour"}
    assert ask(world.outside, *frontend(service), protocol).source == world.outside.address(family)
    for insider in (world.client, world.n1):
        assert servers(insider, *frontend(service), protocol) == {"neighbour", "remote"}
    assert ask(world.client, *frontend(service), protocol).source == world.client.address(family)


def test_local_policy_drops_outsiders_where_there_is_no_endpoint(world, frontend):
    service = world.service(world.remote, externalTrafficPolicy="Local")
    assert outcome(world.outside, *frontend(service)) == "dropped"
    assert ask(world.client, *frontend(service)).server == "remote"


def test_a_pod_is_an_outsider_at_another_nodes_port(world, family):
    service = world.service(world.neighbour, world.third, externalTrafficPolicy="Local")
    assert servers(world.remote, world.n1.address(family), service.node_port) == {"neighbour"}
    assert outcome(world.client, world.n2.address(family), service.node_port) == "dropped"


def test_local_policy_drains_terminating_endpoints(world, frontend):
    draining = endpoint(world.neighbour, ready=False, serving=True, terminating=True)
    service = world.service(draining, world.remote, externalTrafficPolicy="Local")
    assert servers(world.outside, *frontend(service)) == {"neighbour"}
    assert servers(world.client, *frontend(service)) == {"remote"}


@pytest.mark.parametrize("backend", ["neighbour", "remote", "n1", "n2"])
def test_the_node_reaches_its_node_port_on_localhost(world, protocol, backend):
    service = world.service(getattr(world, backend))
    assert ask(world.n1, "127.0.0.1", service.node_port, protocol).server == backend


def test_source_ranges_guard_only_the_balancers_address(world, family, protocol):
    allowed = world.client.address(family) + ("/32" if family == 4 else "/128")
    service = world.service(world.remote, loadBalancerSourceRanges=[f" {allowed} "])
    assert ask(world.client, service.balancer_ips[family], 80, protocol).server == "remote"
    assert outcome(world.outside, service.balancer_ips[family], 80, protocol) == "dropped"
    assert outcome(world.neighbour, service.balancer_ips[family], 80, protocol) == "dropped"
    assert ask(world.outside, service.external_ips[family], 80, protocol).server == "remote"
    assert ask(world.outside, world.n1.address(family), service.node_port, protocol).server == "remote"
    world.edit(service, loadBalancerSourceRanges=["0.0.0.0/0", "::/0"])
    assert ask(world.outside, service.balancer_ips[family], 80, protocol).server == "remote"


def test_affinity_holds_across_addresses_and_can_be_switched(world, family, protocol):
    backends = {"neighbour": world.neighbour, "remote": world.remote, "third": world.third}
    service = world.service(*backends.values(), sessionAffinity="ClientIP")
    for client in (world.n1, world.outside, world.client):
        (chosen,) = servers(client, service.ips[family], 80, protocol, connections=12)
        assert servers(client, service.external_ips[family], 80, protocol, connections=12) == {chosen}
    others = [pod for name, pod in backends.items() if name != chosen]
    world.set_endpoints(service, *others)
    (moved,) = servers(world.client, service.ips[family], 80, protocol, connections=12)
    assert moved != chosen
    world.set_endpoints(service, *backends.values())
    assert servers(world.client, service.ips[family], 80, protocol, connections=12) == {moved}
    world.edit(service, sessionAffinity="None")
    assert servers(world.client, service.ips[family], 80, protocol) == set(backends)


def test_affinity_times_out(world):
    brief = {"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 1}}}
    services = [world.service(world.neighbour, world.remote, world.third, **brief) for _ in range(2)]
    clients = (world.client, world.n1, world.n2)

    def choices():
        return [
            ask(client, ip, 80, protocol).server
            for service in services
            for ip in service.ips.values()
            for client in clients
            for protocol in ("tcp", "udp")
        ]

    before = choices()
    time.sleep(1.3)
    assert choices() != before
