"""SCTP, with real sockets and real checksums."""

import json
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from tests.harness.vm import sctp
from tests.harness.vm.values import PATIENCE

SERVER_PORT, EMPTY_PORT = 2905, 2906
EMPTY_IPS = {4: "10.96.1.1", 6: "fd00:10:96:1::1"}
SILENCE = 3  # seconds after which a packet counts as dropped


def port_of(site):
    """Of the site's Service, also on the nodes."""
    return 30090 + site.node.number


def ips_of(site, third=2):
    return {4: f"10.96.{third}.{site.node.number}", 6: f"fd00:10:96:{third}::{site.node.number}"}


def sctp_port(number, **fields):
    return {"protocol": "SCTP", "port": number, **fields}


@contextmanager
def applied(lab, manifest):
    lab.apply(manifest)
    try:
        yield
    finally:
        lab.delete(manifest)


@contextmanager
def checksum_offload(host, state):
    command = "ethtool", "--offload", "eth0", "tx-checksum-sctp"
    host.run(*command, state)
    try:
        yield
    finally:
        host.run(*command, "off" if state == "on" else "on")


def fragments_made(host):
    counters = json.loads(host.run("nstat", "-asz", "--json", "Ip*FragCreates"))
    return sum(counters["kernel"].values())


@pytest.fixture(scope="module", autouse=True)
def services(lab, sites):
    with ExitStack() as stack:
        # A veth only promises a checksum, and then no receiver would notice a wrong one.
        for host in (lab.outside, *lab.pods):
            stack.enter_context(checksum_offload(host, "off"))
        stack.enter_context(sctp.serving(lab.outside, SERVER_PORT))
        empty = objects.service("empty", list(EMPTY_IPS.values()), [sctp_port(EMPTY_PORT)])
        stack.enter_context(applied(lab, empty))
        for site in sites:
            port, spec = port_of(site), {"type": "NodePort", "selector": site.server.labels}
            ips, ports = list(ips_of(site).values()), [sctp_port(port, nodePort=port, targetPort=SERVER_PORT)]
            stack.enter_context(applied(lab, objects.service(f"sctp-{site.backend}", ips, ports, **spec)))
            stack.enter_context(sctp.serving(site.server, SERVER_PORT))
        for site, other in zip(sites, reversed(sites), strict=True):
            for family in lab.families:
                wait_for(site.client, family, ips_of(other)[family], port_of(other))
                wait_for(site.client, family, ips_of(site)[family], port_of(site))
        yield


def wait_for(*ends):
    return eventually(lambda: sctp.ask(*ends, timeout=SILENCE), PATIENCE)


def is_dropped(attempt):
    try:
        attempt()
    except TimeoutError:
        return True
    return False


def test_a_pod_reaches_pods(here, sites, family):
    for site in sites:
        answer = sctp.ask(here.client, family, site.server.address(family), SERVER_PORT)
        assert (answer.server, answer.source) == (site.server.name, here.client.address(family))


def test_a_pod_reaches_cluster_ips(here, sites, family):
    for site in sites:
        answer = sctp.ask(here.client, family, ips_of(site)[family], port_of(site))
        assert (answer.server, answer.source) == (site.server.name, here.client.address(family))


def test_a_pod_reaches_itself_through_its_service(here, family):
    assert sctp.ask(here.server, family, ips_of(here)[family], port_of(here)).server == here.server.name


def test_the_node_reaches_cluster_ips(here, sites, family):
    for site in sites:
        assert sctp.ask(here.node, family, ips_of(site)[family], port_of(site)).server == site.server.name


@pytest.mark.parametrize("source_port", [0, 3868], ids=["ephemeral", "fixed"])
def test_node_ports_lead_to_pods(lab, here, sites, family, source_port):
    for site in sites:
        frontend = here.node.address(family), port_of(site)
        port = source_port and source_port + here.node.number
        assert sctp.ask(lab.outside, family, *frontend, source_port=port).server == site.server.name


@pytest.mark.parametrize("source_port", [0, 3868], ids=["ephemeral", "fixed"])
def test_the_outside_sees_the_node(lab, here, family, source_port):
    answer = sctp.ask(here.client, family, lab.outside.address(family), SERVER_PORT, source_port=source_port)
    assert (answer.server, answer.source) == ("outside", here.node.address(family))


def test_a_service_without_endpoints_refuses(here, family):
    with pytest.raises(ConnectionRefusedError):
        sctp.ask(here.client, family, EMPTY_IPS[family], EMPTY_PORT)


def test_clients_with_the_same_port_reach_one_server(lab, here, family):
    server = family, lab.outside.address(family), SERVER_PORT
    with ExitStack() as stack:
        exchanges = [
            stack.enter_context(sctp.association(client, *server, source_port=3869))
            for client in (here.node, here.client, here.server)
        ]
        assert len({exchange().source_port for exchange in exchanges}) == 3


@pytest.mark.parametrize("finisher", ["nobody", "node"])
def test_checksums_that_are_left_to_the_nic(lab, here, there, family, finisher):
    """The sender then also makes super-packets. A node whose NIC cannot finish them does so itself."""
    with ExitStack() as stack:
        stack.enter_context(checksum_offload(here.client, "on"))
        if finisher == "node":
            stack.enter_context(checksum_offload(here.node, "off"))
        for site in (here, there):
            assert (
                sctp.ask(here.client, family, ips_of(site)[family], port_of(site)).server == site.server.name
            )


def test_an_association_outlives_a_path_mtu_that_its_chunks_exceed(sites, family):
    """A chunk cannot be cut again, so the client sends it in IP fragments."""
    ebpf, netlink = sites
    server, ip = netlink.server.address(family), ("ip", f"-{family}")
    (route,) = json.loads(netlink.node.run(*ip, "--json", "route", "get", server))
    with ExitStack() as stack:
        exchange = stack.enter_context(
            sctp.association(ebpf.client, family, ips_of(netlink)[family], port_of(netlink))
        )
        for change in (f"route {{}} {server} dev {route['dev']} mtu lock 1280", f"rule {{}} to {server}"):
            netlink.node.run(*ip, *change.format("add").split(), "table", "99")
            stack.callback(netlink.node.run, *ip, *change.format("delete").split(), "table", "99")
        before = fragments_made(ebpf.client)
        assert exchange().server == netlink.server.name
        assert fragments_made(ebpf.client) > before


@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_policy_tells_sctp_from_tcp_and_judges_open_associations(lab, here, there, direction):
    """`here` enforces it: as the server's node for ingress, and as the client's for egress."""
    origin, target = (there, here) if direction == "ingress" else (here, there)
    subject = target.server if direction == "ingress" else origin.client
    ends = [(origin.client, family, ips_of(target)[family], port_of(target)) for family in lab.families]

    def allowing(*ports):
        spec = {"policyTypes": [direction.title()], direction: [{"ports": list(ports)}]}
        return objects.network_policy("sctp", subject.labels, **spec)

    others = {"protocol": "TCP", "port": SERVER_PORT}, sctp_port(port_of(target))
    with ExitStack() as stack:
        exchanges = [stack.enter_context(sctp.association(*each)) for each in ends]
        stack.enter_context(applied(lab, allowing(*others)))
        eventually(lambda: is_dropped(lambda: sctp.ask(*ends[0], timeout=SILENCE)), PATIENCE)
        assert is_dropped(lambda: sctp.ask(*ends[1], timeout=SILENCE))
        assert all(is_dropped(partial(exchange, SILENCE)) for exchange in exchanges)
        lab.apply(allowing(sctp_port(SERVER_PORT)))
        for each in ends:
            assert wait_for(*each).server == target.server.name
