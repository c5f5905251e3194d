"""What Services and host ports may do at the API server's addresses."""

from ipaddress import ip_address, ip_network

import pytest

from dataplane.state import Endpoint, HostPort, PodLink, Protocol
from tests.harness.model.api_service import (
    BALANCERS,
    CLUSTER_IPS,
    OTHER_IPS,
    PORT,
    SERVERS,
    api,
    endpoints,
    key,
    other,
)
from tests.harness.model.builders import NODE_ADDRESSES, Programmed, drop, put, service

PODS = {4: "10.244.1.9", 6: "fd00:10:244:1::9"}
OWN = dict(zip((4, 6), NODE_ADDRESSES, strict=True))

pytestmark = pytest.mark.parametrize("family", [4, 6])


def dial(model, address, is_cut_off=False):
    dialled = frozenset([Endpoint(ip_address(address), 6443)])
    model.add(model.cluster.set_api_access(dialled, is_cut_off=is_cut_off))


def test_an_endpoint_of_the_api_is_spared_whichever_comes_first_and_while_it_is_one(family):
    server, claim = key(SERVERS[family]), [other(family, externalIPs=[SERVERS[family]])]
    for first, second in ((claim, api(family)), (api(family), claim)):
        model = Programmed(*first)
        model.apply(put(*second))
        assert server not in model.frontends and key(OTHER_IPS[family]) in model.frontends
        assert server in model.problems["default/a"]
    model.apply(put(endpoints("kubernetes", family)))
    assert server not in model.frontends, "a server that restarts takes itself off the list"
    model.apply(put(endpoints("kubernetes", family, BALANCERS[family])))
    assert server in model.frontends and model.problems == {}


def test_no_kind_of_address_takes_the_one_that_is_dialled(family):
    own = OWN[family]
    claims = {
        own: other(family, {"port": 80, "nodePort": 6443}),
        BALANCERS[family]: other(family, ingress=[{"ip": BALANCERS[family]}]),
        OTHER_IPS[family]: other(family),
    }
    for address, claim in claims.items():
        model = Programmed(*api(family), claim, endpoints("a", family, PODS[family]))
        assert key(address) in model.frontends
        dial(model, address)
        assert key(address) not in model.frontends
        model.apply(drop(claim))
        assert model.problems == {}
    pod = PodLink(
        "dp1", 9, "", "", (ip_address(PODS[family]),), False, (HostPort(None, 6443, 80, Protocol.TCP),)
    )
    model.add(model.cluster.set_pod(pod.name, pod))
    assert key(own) in model.frontends
    dial(model, own)
    assert key(own) not in model.frontends


def test_the_apis_own_cluster_ip_stays_even_while_the_agent_is_cut_off(family):
    model = Programmed(*api(family), service("a", [CLUSTER_IPS[family]], [PORT]))
    dial(model, CLUSTER_IPS[family], is_cut_off=True)
    assert model.frontends[key(CLUSTER_IPS[family])].backends == {(ip_address(SERVERS[family]), 6443)}


def test_a_balancer_leads_only_to_api_servers_and_admits_this_node(family):
    balancer, office = BALANCERS[family], {4: "203.0.113.0/24", 6: "2001:db8:f::/48"}[family]
    model = Programmed(
        *api(family), other(family, ingress=[{"ip": balancer}], loadBalancerSourceRanges=[office])
    )
    dial(model, balancer)
    assert key(balancer) not in model.frontends
    model.apply(put(endpoints("a", family, SERVERS[family], PODS[family])))
    frontend = model.frontends[key(balancer)]
    assert frontend.backends == {(ip_address(SERVERS[family]), 6443)} and model.problems == {}
    assert frontend.source_ranges >= {ip_network(office), ip_network(OWN[family])}
    assert not any(ip_address(PODS[family]) in network for network in frontend.source_ranges)
    dial(model, balancer, is_cut_off=True)
    assert key(balancer) not in model.frontends
    dial(model, balancer)
    assert model.frontends[key(balancer)] == frontend
