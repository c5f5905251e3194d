"""A second uplink that is an IP tunnel. What arrives by GRE still has its outer headers in front."""

import pytest

from control.lab.traffic import ask, eventually
from tests.harness.vm.values import PATIENCE, PORT

NEAR_END, FAR_END = {4: "172.29.0.1", 6: "fd29::1"}, {4: "172.29.0.2", 6: "fd29::2"}


@pytest.fixture(params=["gre", "sit mode any"], ids=["gre", "sit"])
def kind(request, lab, here):
    for host, peer, addresses in ((here.node, lab.outside, NEAR_END), (lab.outside, here.node, FAR_END)):
        host.ip(
            [
                f"link add side up type {request.param} local {host.address(4)} remote {peer.address(4)}",
                f"address add {addresses[4]}/24 dev side",
                f"address add {addresses[6]}/64 dev side",
            ]
        )
    yield request.param
    for host in (here.node, lab.outside):
        host.ip(["link delete side"])


def test_pods_are_masqueraded_and_node_ports_are_served(lab, here, kind):
    for family in lab.families:
        eventually(
            lambda family=family: ask(here.client, FAR_END[family], PORT).source == NEAR_END[family], PATIENCE
        )
        for protocol, payload in (("tcp", bytes(50_000)), ("udp", bytes(1000))):
            assert (
                ask(here.client, FAR_END[family], PORT, protocol, payload, timeout=PATIENCE).payload
                == payload
            )
            if (kind, here.backend) != ("gre", "ebpf"):  # docs/guide/backends.md has that limit
                answer = ask(
                    lab.outside, NEAR_END[family], here.node_port, protocol, payload, timeout=PATIENCE
                )
                assert (answer.server, answer.payload) == (here.server.name, payload)
