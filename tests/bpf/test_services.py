"""The choice of a backend, and the maps that it is made from."""

import random
import struct
from collections import Counter
from ipaddress import ip_network

import pytest
from scapy.layers.inet import TCP, UDP
from scapy.layers.l2 import Ether

from dataplane.addresses import parse_address
from dataplane.ebpf.services import ServiceMaps
from dataplane.ebpf.sweep import drop_expired
from dataplane.state import Affinity, Endpoint, Frontend, FrontendKey, Protocol
from tests.harness.bpf.rig import ADDRESSES, LIMITS, ROUTER_MAC, UPLINK_MAC, ip

CLIENTS = range(1, 3001)


def choices(rig, a, dialled, ports):
    """The backend port for each of many outside clients. They outnumber the table, so few flows last."""
    rig.serve(dialled, 30080, *((a.remote, port) for port in ports))
    frame = bytearray(
        bytes(Ether(src=ROUTER_MAC, dst=UPLINK_MAC) / ip(a.outsider, dialled) / UDP(dport=30080))
    )
    chosen = []
    for client in CLIENTS:
        struct.pack_into("!H", frame, len(frame) - 8, client)
        chosen += struct.unpack("!H", rig.run("from_uplink", bytes(frame)).frame[-6:-4])
    return chosen


@pytest.mark.parametrize("count", [10, 200])
def test_outside_clients_are_hashed_consistently(rig, a, count):
    ports = range(1, count + 1)
    before = choices(rig, a, a.node, ports)
    assert choices(rig, a, a.service, ports) == before
    assert max(Counter(before).values()) < (1.2 if count == 10 else 2.2) * len(CLIENTS) / count
    after = choices(rig, a, a.node, ports[1:])
    moved = sum(old != new for old, new in zip(before, after, strict=True))
    assert 1 not in after
    assert moved <= (before.count(1) if count == 10 else 3 * len(CLIENTS) / count)


def test_every_backend_of_a_long_run_keeps_its_udp_flows(rig, a):
    backends = [(a.remote, port) for port in range(1, 300)]
    rig.serve(a.service, 80, *backends)
    datagrams = [ip(a.pod, a.service) / UDP(sport=port, dport=80) for port in range(1, 60)]
    before = [rig.run("from_pod", datagram).packet.dport for datagram in datagrams]
    rig.serve(a.service, 80, *backends, (a.remote, 999))
    assert [rig.run("from_pod", datagram).packet.dport for datagram in datagrams] == before


def test_the_nodes_own_udp_flow_hides_a_node_port_only_until_it_falls_silent(rig, a):
    rig.serve(a.node, 30080, (a.pod, 8080))
    arriving = ip(a.outsider, a.node) / UDP(sport=5000, dport=30080)
    rig.run("to_uplink", ip(a.node, a.outsider) / UDP(sport=30080, dport=5000))
    ((slot, _),) = rig.entries("flows")
    rig.age(slot, seconds=1)
    assert rig.run("from_uplink", arriving).packet.dst == a.node
    for _ in range(3):
        rig.age(slot, seconds=1)
    assert rig.run("from_uplink", arriving).packet.dst == a.pod


def test_a_late_reply_reaches_a_client_that_has_a_services_address_and_port(rig, a):
    rig.serve(a.outsider, 5000, (a.neighbour, 8080))
    rig.run("from_uplink", ip(a.outsider, a.node) / UDP(sport=5000, dport=123))
    ((slot, _),) = rig.entries("flows")
    for _ in range(4):
        rig.age(slot, seconds=1)
    assert rig.run("to_uplink", ip(a.node, a.outsider) / UDP(sport=123, dport=5000)).packet.dst == a.outsider


def test_affinity_expires_from_its_map(rig, a):
    rig.serve(a.service, 80, *((a.remote, port) for port in range(1, 99)), affinity=Affinity(7, 60))
    assert (
        len(
            {
                rig.run("from_pod", ip(a.pod, a.service) / TCP(sport=n, dport=80)).packet.dport
                for n in range(9)
            }
        )
        == 1
    )
    affinities = rig.datapath.maps["affinities"]
    drop_expired(affinities)
    ((key, value),) = affinities.items()
    affinities.put(key, {**value, "expires": 1})
    drop_expired(affinities)
    assert list(affinities.items()) == []


def key(port):
    return FrontendKey(parse_address(ADDRESSES[4].service), port, Protocol.TCP)


def backends(ports):
    return frozenset(Endpoint(parse_address(ADDRESSES[4].remote), port) for port in ports)


def random_frontend(chance):
    def some():
        return backends(chance.sample(range(1, 9), chance.randrange(4)))

    ranges = frozenset(
        map(ip_network, chance.sample(["0.0.0.0/0", "10.0.0.0/8", "10.1.2.3/32"], chance.randrange(3)))
    )
    return Frontend(
        some(),
        chance.choice([None, some()]),
        chance.random() < 0.5,
        chance.choice([None, Affinity(2**32 - 1, 5)]),
        chance.choice([None, ranges]),
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_holds_what_was_asked_through_churn_and_restarts(rig, problems, seed):
    chance, wanted = random.Random(seed), {}
    maps = ServiceMaps(rig.datapath.maps, problems)
    for _ in range(150):
        changes = {
            key(chance.randrange(1, 12)): chance.choice([None, random_frontend(chance)]) for _ in range(3)
        }
        wanted = {key: frontend for key, frontend in (wanted | changes).items() if frontend}
        if chance.random() < 0.1:
            maps = ServiceMaps(rig.datapath.maps, problems)
            maps.update(wanted)
            maps.prune()
        else:
            maps.update(changes)
        assert maps.read() == wanted
    assert not ServiceMaps(rig.datapath.maps, problems).update(wanted)
    maps.update(dict.fromkeys(wanted))
    assert rig.entries("frontends") == rig.entries("source_ranges") == []
    maps.update({key(1): Frontend(backends(range(1, LIMITS.backends + 1)))})
    assert problems.lines() == []


def test_what_does_not_fit_is_reported_and_waits_for_room(rig, problems):
    first, second = (Frontend(backends(range(start, start + 600))) for start in (1, 1000))
    rig.backend.update_frontends({key(1): first, key(2): second, key(3): Frontend(backends([1]))})
    assert rig.backend.read_frontends().keys() == {key(1), key(3)}
    assert "backends is full at 1024 entries" in problems.lines()[0]
    rig.backend.update_frontends({key(1): None})
    rig.backend.maintain()
    assert rig.backend.read_frontends()[key(2)] == second
    assert problems.lines() == []

    rig.backend.update_frontends(
        {key(port): Frontend(frozenset()) for port in range(10, 10 + LIMITS.frontends)}
    )
    assert "frontends is full at 64 entries" in problems.lines()[0]
    assert rig.backend.read_frontends()[key(2)] == second
