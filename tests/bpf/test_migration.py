"""The time between a new flow table's start and the end of the copy, which real traffic seldom meets."""

import os
from dataclasses import replace

import pytest
from scapy.layers.inet import ICMP, TCP, UDP

from bench.methods import pinned_to
from dataplane.ebpf import flow_table, syscall
from dataplane.ebpf.load import migration
from dataplane.ebpf.load.loader import _STAGES, load
from dataplane.layout import TYPES
from tests.harness.bpf.rig import ADDRESSES, LIMITS, ip
from tests.harness.bpf.senders import Conversation


def test_a_miss_looks_in_the_previous_table_until_the_copy_ends(start):
    a = ADDRESSES[4]

    def reply(rig, family, port):
        b = ADDRESSES[family]
        return rig.run(
            "from_pod", ip(b.neighbour, b.pod) / TCP(sport=8080, dport=port, flags="SA"), "neighbour"
        )

    old = start(LIMITS)
    for b in ADDRESSES.values():
        old.serve(b.service, 80, (b.neighbour, 8080))
        for port in (1001, 1002):
            old.run("from_pod", ip(b.pod, b.service) / TCP(sport=port, dport=80))
    datagram = old.run("from_pod", ip(a.pod, a.service) / UDP(sport=1003, dport=80)).packet
    masqueraded = old.run("to_uplink", ip(a.pod, a.outsider) / UDP(sport=1004, dport=80)).packet
    for slot, _ in old.entries("flows"):
        old.age(slot, seconds=-3600)  # on a busy machine, the next load takes longer than a UDP flow lasts

    new = start(replace(LIMITS, flows=2 * LIMITS.flows))
    new.datapath.take_over()
    assert new.entries("flows") == []
    # The old hooks hand their packets on, and the Service is gone, so only a migrated flow knows it.
    assert [reply(old, family, 1001).packet.src for family in (4, 6)] == [a.service, ADDRESSES[6].service]
    error = new.run("from_pod", ip(a.neighbour, a.pod) / ICMP(type=3, code=3) / datagram, "neighbour")
    assert error.packet.src == a.service
    assert len(new.entries("flows")) == 3

    # The node's own socket may not take the port of a flow that is yet to be migrated.
    own = new.run("to_uplink", ip(a.node, a.outsider) / UDP(sport=masqueraded.sport, dport=80)).packet
    assert own.sport != masqueraded.sport

    new.datapath.drop_other_loads()
    assert list(new.root.glob("previous*")) == []
    assert [flow["sides"][0]["packets"] for _, flow in new.entries("flows")] == [1] * 7
    assert [reply(new, family, 1002).packet.src for family in (4, 6)] == [a.service, ADDRESSES[6].service]


@pytest.fixture
def on_one_cpu():
    with pinned_to(min(os.sched_getaffinity(0))):
        yield


@pytest.mark.long
def test_a_flow_that_is_migrated_between_a_packets_two_lookups_is_found(start, on_one_cpu):
    """The packet is stopped after its miss in the new table, and resumed from the CPU's packet context."""
    a, old = ADDRESSES[4], start(LIMITS)
    old.serve(a.service, 80, (a.remote, 8080))
    assert Conversation(old, a).open()
    new = start(replace(LIMITS, flows=2 * LIMITS.flows))
    new.serve(a.service, 80, (a.remote, 8080))
    new.datapath.take_over()
    packet = ip(a.pod, a.service) / TCP(sport=1000, dport=80, flags="A", seq=101, ack=501)
    with syscall.opened(new.datapath._load / "stages") as stages:
        syscall.delete(stages, TYPES["u32"].encode(_STAGES.index("decide")))
    assert new.run("from_pod", packet).verdict == "drop"
    migration.migrate_all(new.root, new.datapath._load, new.datapath._previous)
    assert new.run("stage_decide", packet, "pod").packet.dst == a.remote


@pytest.mark.long
def test_flows_in_extra_slots_are_carried_past_any_share(start):
    a = ADDRESSES[4]
    old = start(replace(LIMITS, flows=400))
    old.serve(a.service, 80, (a.remote, 8080))
    ports = range(1, 301)
    assert all(Conversation(old, a, port).open() for port in ports)
    assert len(old.entries("flows_extra")) >= 100

    new = start(replace(LIMITS, flows=330))
    new.datapath.take_over()
    assert all(Conversation(new, a, port).is_translated() for port in ports[::3])
    new.datapath.drop_other_loads()
    assert list(new.root.glob("previous*")) == []
    assert all(Conversation(new, a, port).is_translated() for port in ports)
    assert sum(held for _, held in new.entries("flow_shares")) == len(new.entries("flows_extra"))


def test_extra_slots_outlive_a_restart(start):
    a, limits = ADDRESSES[4], replace(LIMITS, flows=64)
    old = start(limits)
    old.serve(a.service, 80, (a.remote, 8080))
    assert all(Conversation(old, a, port).open() for port in range(1, 45))

    assert flow_table.count(load(old.root, limits).maps) == 44
