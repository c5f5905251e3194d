"""What only real agents and pods show, and the traffic suite does not ask of every backend."""

import socket
import threading
from contextlib import contextmanager, nullcontext
from signal import SIGKILL

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from control.lab.traffic import Connection, ask
from tests.harness.probes import capture, ip_header, nft_table, send_raw
from tests.harness.world import PORT, World

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def world(in_sandbox):
    with World(("netlink", "netlink")) as world:
        yield world


def mac_of(host, link="eth0"):
    return host.run("ip", "-brief", "link", "show", link).split()[2]


def test_a_restart_loses_no_packet(world):
    service = world.service(world.remote)
    targets = [(address, 80) for address in service.ips.values()]
    targets += [(address, PORT) for address in world.internet.values()]
    flows = [Connection(world.client, *target, protocol) for target in targets for protocol in ("tcp", "udp")]
    first = [flow.ask() for flow in flows]
    world.n1.stop_agent(SIGKILL)
    restart = threading.Thread(target=world.n1.start_agent)
    restart.start()
    while restart.is_alive():
        assert [flow.ask() for flow in flows] == first
        assert ask(world.client, service.ips[4], 80, "udp").server == "remote"
    assert world.n1.is_ready()
    for flow, answer in zip(flows, first, strict=True):
        with flow:
            assert flow.ask() == answer


def test_our_services_win_over_rules_left_behind(world):
    service = world.service(world.remote)
    stale = f"ip daddr {service.ips[4]} tcp dport 80 dnat ip to {world.neighbour.address(4)}:{PORT}"
    hooks = ("prerouting", "output")
    chains = (f"chain at_{hook} {{ type nat hook {hook} priority -100; {stale}; }}" for hook in hooks)
    with nft_table(world.n1, "\n".join(chains)):
        assert {ask(client, service.ips[4], 80).server for client in (world.client, world.n1)} == {"remote"}


@contextmanager
def without_agent_and_table(node):
    node.stop_agent()
    node.run("nft", "flush ruleset")
    try:
        yield
    finally:
        node.start_agent()


def test_a_client_on_localhost_has_affinity_and_is_refused_by_an_empty_service(world):
    sticky = world.service(world.neighbour, world.remote, sessionAffinity="ClientIP")
    empty = world.service()
    assert len({ask(world.n1, "127.0.0.1", sticky.node_port).server for _ in range(12)}) == 1
    for protocol in ("tcp", "udp"):
        with pytest.raises(ConnectionRefusedError):
            ask(world.n1, "127.0.0.1", empty.node_port, protocol)
    assert len(ask(world.n1, "127.0.0.1", sticky.node_port, "udp", bytes(4000)).payload) == 4000


@pytest.mark.parametrize("state", [nullcontext, without_agent_and_table])
def test_node_ports_on_localhost_do_not_expose_localhost(world, state):
    service = world.service(world.remote)
    assert ask(world.n1, "127.0.0.1", service.node_port).server == "remote"
    pod_link = world.n1.run("ip", "route", "get", world.client.address(4)).split()[2]
    with state(world.n1), world.n1.socket(4, socket.SOCK_DGRAM) as listener:
        listener.bind(("", 7))
        listener.settimeout(2)
        for sender, link in ((world.outside, "eth0"), (world.client, pod_link)):
            with sender.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
                for address in ("127.0.0.1", world.n1.address(4)):
                    packet = IP(src=sender.address(4), dst=address) / UDP(sport=7, dport=7) / address
                    frame = Ether(src=mac_of(sender), dst=mac_of(world.n1, link)) / packet
                    wire.sendto(bytes(frame), ("eth0", 0))
            assert listener.recv(100).decode() == world.n1.address(4)


def test_a_pod_cannot_borrow_an_address_without_rp_filter(world, family):
    links = [line.split("@")[0].split()[0] for line in world.n1.run("ip", "-brief", "link").splitlines()]
    world.n1.set_sysctls({f"ipv4/conf/{link}/rp_filter": "0" for link in ("all", *links)})
    with capture(world.neighbour) as arriving:
        for source in (world.remote, world.outside, world.client):
            header = ip_header(source.address(family), world.neighbour.address(family))
            send_raw(world.client, header / UDP(sport=7, dport=7) / source.name)
        assert bytes(arriving.next(lambda packet: UDP in packet)[UDP].payload) == b"client"
