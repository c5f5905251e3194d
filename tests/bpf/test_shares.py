"""Who gets the flow table's room when there is little."""

import itertools
from ipaddress import ip_address

import pytest
from scapy.layers.inet import TCP

from dataplane.ebpf.observer import Shortages
from dataplane.ebpf.sweep import sweep
from tests.harness.bpf.rig import ADDRESSES, LIMITS, ip
from tests.harness.bpf.senders import Conversation, flood_from_many

ARRAY = EXTRA = LIMITS.flows // 2
PORTS = itertools.count(1)
pytestmark = pytest.mark.usefixtures("talk")


class Visit:
    """A connection from outside, through the Service's port 81 to the pod."""

    def __init__(self, rig, a, client):
        self._rig, self._a, self._port = rig, a, next(PORTS)
        self._client = str(ip_address(a.outsider) + client)

    def send(self, flags, seq, ack=0):
        header = TCP(sport=self._port, dport=81, flags=flags, seq=seq, ack=ack)
        return self._rig.run("from_uplink", ip(self._client, self._a.service) / header).verdict == "redirect"

    def open(self):
        if not self.send("S", 100):
            return None
        answer = TCP(sport=8080, dport=self._port, flags="SA", seq=500, ack=101)
        self._rig.run("from_pod", ip(self._a.pod, self._client) / answer)
        return self.send("A", 101, 501) and self


def dial(rig, a, times, pod="pod"):
    return list(filter(None, (Conversation(rig, a, next(PORTS), pod).open() for _ in range(times))))


def visit(rig, a, clients):
    rig.serve(a.service, 81, (a.pod, 8080))
    return list(filter(None, (Visit(rig, a, client).open() for client in clients)))


def test_a_pod_leaves_a_quarter_of_the_extra_slots_whatever_family_it_uses(rig, a, problems):
    shortages = Shortages(rig.datapath.maps, problems)
    held = dial(rig, a, LIMITS.flows + 50)
    assert ARRAY + 0.7 * EXTRA < len(held) < ARRAY + 0.8 * EXTRA
    assert rig.drops() == {"flow_table_full": LIMITS.flows + 50 - len(held)}
    shortages.check()
    assert any(line.startswith(f"{a.pod} holds more than its share") for line in problems.lines())

    other = ADDRESSES[6 if "." in a.pod else 4]
    rig.serve(other.service, 80, (other.remote, 8080))
    assert len(dial(rig, other, 20)) <= 2  # what the array still had
    assert len(dial(rig, a, 10, "neighbour")) == len(visit(rig, a, [0] * 10)) == 10


def test_a_client_outside_leaves_room_too(rig, a):
    assert len(visit(rig, a, [0] * LIMITS.flows)) < ARRAY + 0.8 * EXTRA
    assert len(dial(rig, a, 10)) == len(visit(rig, a, [1] * 10)) == 10


def test_a_pod_past_its_share_reuses_its_own_slots_and_gains_none_of_others(rig, a):
    held = dial(rig, a, LIMITS.flows + 100)
    for _ in range(80):  # enough for the neighbour's closed flows to fill its own share
        (brief,) = dial(rig, a, 1, "neighbour")
        brief.client("R", 101)
        held += dial(rig, a, 2)
    assert len(held) < ARRAY + 0.8 * EXTRA
    for conversation in held[::2]:
        conversation.client("R", 101)
    assert len(dial(rig, a, 20)) == 20


def test_a_flood_from_many_addresses_does_not_shut_out_a_busy_pod(rig, a):
    held = dial(rig, a, ARRAY + EXTRA // 4)
    assert set(flood_from_many(rig, a, 4 * LIMITS.flows)) == {"redirect"}
    assert len(rig.entries("flows")) > 0.95 * LIMITS.flows
    assert len(dial(rig, a, 20)) == 20
    assert all(conversation.is_translated() for conversation in held)


def test_a_pod_cannot_take_the_whole_table_over_from_a_flood(rig, a):
    assert set(flood_from_many(rig, a, 4 * LIMITS.flows)) == {"redirect"}
    assert len(dial(rig, a, LIMITS.flows + 100)) < ARRAY + 0.6 * EXTRA
    assert len(dial(rig, a, 20, "neighbour")) == 20


def test_a_table_full_of_connections_names_the_drop_and_spares_the_node(rig, a):
    clients, opened = itertools.count(), []
    while len(opened) < LIMITS.flows:
        opened += visit(rig, a, [next(clients)])
    before = rig.drops().get("flow_table_full", 0)
    assert dial(rig, a, 1) == []
    assert rig.drops() == {"flow_table_full": before + 1}
    assert rig.run("to_pod", ip(a.gateway, a.pod) / TCP(sport=40000)).verdict == "pass"
    assert rig.run("from_pod", ip(a.pod, a.gateway) / TCP(dport=40000, flags="SA")).verdict == "pass"
    assert all(each.send("A", 101, 501) for each in opened)

    for each in opened[::14]:  # leaves it 93% full, with the room scattered
        each.send("R", 101)
    for _ in range(500):
        conversation = Conversation(rig, a, next(PORTS))
        assert conversation.client("S", 100).verdict == "redirect"
        conversation.client("R", 101)


def test_extra_slots_are_given_back(rig, a):
    dial(rig, a, ARRAY + EXTRA // 2)
    assert len(rig.entries("flows_extra")) >= EXTRA // 2
    for slot, _ in rig.entries("flows"):
        rig.age(slot, seconds=10**6)
    assert sweep(rig.datapath) == 0
    assert rig.flow_keys() == rig.entries("flows_extra") == rig.entries("flow_shares") == []
    assert rig.datapath.maps["extra_usage"].get(0)["flows"] == 0
