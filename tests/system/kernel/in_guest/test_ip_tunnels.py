"""A second uplink that is an IP tunnel. What arrives by GRE still has its outer headers in front."""

import pytest

from control.lab import objects
from control.lab.traffic import ask, eventually
from tests.harness.vm.values import PATIENCE, PORT

NEAR_END, FAR_END = {4: "172.29.0.1", 6: "fd29::1"}, {4: "172.29.0.2", 6: "fd29::2"}
BEYOND_IPS, BEYOND_PORT, EMPTY_PORT = {4: "10.96.4.1", 6: "fd00:10:96:4::1"}, 30070, 30071
KINDS = {"gre": ("gre", 4), "ip6gre": ("ip6gre", 6), "sit": ("sit mode any", 4)}
EXCHANGES = ("tcp", bytes(50_000)), ("udp", bytes(1000))


@pytest.fixture(scope="module", autouse=True)
def services(lab):
    """One whose endpoint lies beyond the tunnel, and one without endpoints."""
    ports = objects.tcp_and_udp(80, nodePort=BEYOND_PORT)
    manifests = [
        objects.service("beyond", list(BEYOND_IPS.values()), ports, type="NodePort"),
        *(objects.endpoint_slice("beyond", f, [FAR_END[f]], objects.tcp_and_udp(PORT)) for f in FAR_END),
        objects.service(
            "nothing",
            ["10.96.4.2", "fd00:10:96:4::2"],
            objects.tcp_and_udp(80, nodePort=EMPTY_PORT),
            type="NodePort",
        ),
    ]
    lab.apply(*manifests)
    yield
    lab.delete(*manifests)


@pytest.fixture(params=KINDS)
def tunnel(request, lab, here):
    kind, underlay = KINDS[request.param]
    for host, peer, addresses in ((here.node, lab.outside, NEAR_END), (lab.outside, here.node, FAR_END)):
        ends = f"local {host.address(underlay)} remote {peer.address(underlay)}"
        host.ip(
            [
                f"link add side up type {kind} {ends}",
                f"address add {addresses[4]}/24 dev side",
                f"address add {addresses[6]}/64 dev side nodad",
            ]
        )
    for family in lab.families:
        eventually(
            lambda family=family: ask(here.client, FAR_END[family], PORT).source == NEAR_END[family], PATIENCE
        )
    yield
    for host in (here.node, lab.outside):
        host.ip(["link delete side"])


def test_it_carries_masqueraded_and_service_traffic(lab, here, there, tunnel):
    for family in lab.families:
        for client, address, port, server in (
            (here.client, FAR_END[family], PORT, lab.outside),
            (lab.outside, NEAR_END[family], here.node_port, here.server),
            (lab.outside, NEAR_END[family], there.node_port, there.server),
            (here.client, BEYOND_IPS[family], 80, lab.outside),
            (here.node, BEYOND_IPS[family], 80, lab.outside),
            (lab.outside, here.node.address(family), BEYOND_PORT, lab.outside),
        ):
            for protocol, payload in EXCHANGES:
                answer = ask(client, address, port, protocol, payload, timeout=PATIENCE)
                assert (answer.server, answer.payload) == (server.name, payload)
        for protocol in ("tcp", "udp"):
            with pytest.raises(ConnectionRefusedError):
                ask(lab.outside, NEAR_END[family], EMPTY_PORT, protocol, timeout=PATIENCE)
