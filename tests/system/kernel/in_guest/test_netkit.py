"""Pods on netkit pairs, which all pods of this lab have."""

import json
import socket

from scapy.layers.inet import UDP
from scapy.layers.l2 import Ether

from control.dpctl.client import ask_agent
from control.lab.traffic import Connection
from dataplane.kernel import rtnl_read
from tests.harness.probes import capture, ip_header
from tests.harness.vm.values import PATIENCE, PORT

EXCHANGES = 100
ETHER_TYPES = {4: 0x0800, 6: 0x86DD, "experimental": 0x88B5}


def link_of(pod):
    return next(each["link"] for each in ask_agent(pod.node.state_dir, "pods") if each["name"] == pod.name)


def packets_seen_by_tc(pod):
    qdiscs = json.loads(pod.node.run("tc", "-json", "-stats", "qdisc", "show", "dev", link_of(pod)))
    return next(each["packets"] for each in qdiscs if each["kind"] == "clsact")


def test_pods_get_a_netkit_pair_and_the_agent_is_content(here):
    with here.client.entered():
        assert rtnl_read.link_named("eth0").kind == "netkit"
    assert not [each for each in ask_agent(here.node.state_dir, "status")["problems"] if "netkit" in each]


def test_an_established_flow_skips_tc_and_is_counted_exactly(sites, family):
    here, there = sites
    with Connection(here.client, there.cluster_ips[family], 80, "udp", timeout=PATIENCE) as connection:
        connection.ask()
        before = packets_seen_by_tc(here.client)
        for _ in range(EXCHANGES - 1):
            assert connection.ask().source == here.client.address(family)
        assert packets_seen_by_tc(here.client) - before < EXCHANGES / 2
        listed = here.node.dpctl("flows", "--active", "-o", "json", f"--port={connection.source_port}").stdout
    (record,) = (each for each in map(json.loads, listed.splitlines()) if each["protocol"] == "UDP")
    assert record["sent"]["packets"] == record["received"]["packets"] == EXCHANGES


def test_a_pod_borrows_neither_anothers_flow_nor_another_ether_type(sites, family):
    here, there = sites
    address = there.server.address(family)

    def send(pod, source_port, ether_type, payload):
        datagram = ip_header(here.client.address(family), address) / UDP(sport=source_port, dport=PORT)
        frame = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02", type=ether_type) / datagram / payload
        with pod.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as raw:
            raw.sendto(bytes(frame), ("eth0", ETHER_TYPES[family]))

    with (
        Connection(here.client, address, PORT, "udp", timeout=PATIENCE) as flow,
        capture(there.node) as arriving,
    ):
        for _ in range(3):  # so that not all fall on the packet that revalidates the flow
            flow.ask()
            send(here.server, flow.source_port, ETHER_TYPES[family], b"probe: forged")
            send(here.client, flow.source_port, ETHER_TYPES["experimental"], b"probe: not IP")
        flow.ask(b"probe: real")
        assert bytes(arriving.next(lambda packet: b"probe: " in bytes(packet))).endswith(b"probe: real")
