"""Packets that are in a table while it is written.

Each test makes the way through the table long, so that most transactions meet a packet there.
"""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest

from bench.methods import pinned_to
from control.lab.traffic import eventually
from dataplane.kernel.netfilter.rewrite import rewrite
from dataplane.policy.secondary.pod_rules import AlwaysAllowed
from dataplane.policy.secondary.pod_table import PodTable
from dataplane.policy_state import Group, PolicyState, RuleAction, Subject
from tests.harness.nftables.hosts import FAR, POD
from tests.harness.nftables.rules import CLOSED, changes, joining, leaving, ports, rule
from tests.harness.nftables.values import PORT, SERVICE, frontend, key
from tests.harness.probes import counted, nft_table

pytestmark = pytest.mark.long

FLOODED, WRITES = 9, 12
MISSES = ["udp dport 1 drop"] * 1000
DELAY = f"""table inet delay {{
    chain misses {{ {"; ".join(MISSES)}; }}
    chain delay {{ type filter hook prerouting priority 0; {"jump misses; " * 20} }}
}}"""
SLOW_TIER = tuple(rule(RuleAction.ALLOW, on=ports(number)) for number in range(100, 250))


@contextmanager
def flooding(client, address, family):
    """Sends from one core, and leaves the caller and its nft another."""

    def send():
        with pinned_to(max(cores)), client.socket(family, socket.SOCK_DGRAM) as sender:
            while not done.is_set():
                with suppress(OSError):
                    sender.sendto(b"", (address, FLOODED))

    done, cores = threading.Event(), os.sched_getaffinity(0)
    with pinned_to(min(cores)), ThreadPoolExecutor(1) as pool:
        sending = pool.submit(send)
        try:
            yield
        finally:
            done.set()
        sending.result()


def counter(name, hook, priority, match=f"udp dport {FLOODED}", verdict=""):
    return f"""
        counter {name} {{ }}
        chain {name} {{
            type filter hook {hook} priority {priority}
            {match} counter name {name} {verdict}
        }}"""


@contextmanager
def none_arrives(hosts, family):
    """Floods the pod from far away."""
    with (
        nft_table(hosts.pod, counter("arrived", "input", 10, verdict="drop")),
        nft_table(hosts.far, counter("sent", "output", 0)),
        flooding(hosts.far, POD[family], family),
    ):
        eventually(lambda: counted(hosts.far, "sent"))
        yield
        assert counted(hosts.pod, "arrived") == 0


@contextmanager
def delayed(host):
    """Of hooks with one priority the newer is first, so this comes between a base chain and its successor."""
    host.run("nft", "-f", "-", stdin=DELAY)
    yield
    host.run("nft", "delete table inet delay")


def test_a_denied_packet_stays_so_while_its_rule_gives_way_to_another(hosts, family):
    backend = hosts.restart()

    def write(number):
        denying = rule(RuleAction.DENY, name=str(number))
        backend.update_policy(changes({"dpv0": Subject(((*SLOW_TIER, denying),))}))

    write(0)
    with none_arrives(hosts, family):
        for number in range(WRITES):
            write(number + 1)


def test_a_denied_packet_is_not_led_to_a_chain_that_it_finds_empty(hosts, family):
    backend = hosts.restart()
    backend.update_policy(changes({"up0": Subject(egress=(SLOW_TIER,)), "dpv0": Subject(CLOSED)}))
    with none_arrives(hosts, family):
        for number in range(WRITES):
            allowing = rule(RuleAction.ALLOW, on=ports(1000 + number))
            backend.update_policy(changes({"dpv0": Subject(((allowing, *CLOSED[0]),))}))


def test_a_denied_packet_stays_so_while_its_denial_moves_to_the_other_end(hosts, family):
    at_server = changes({"up0": Subject(egress=(SLOW_TIER,)), "dpv0": Subject(CLOSED)})
    at_client = changes({"up0": Subject(egress=CLOSED), "dpv0": None})
    backend = hosts.restart()
    backend.update_policy(at_server)
    with none_arrives(hosts, family):
        for _ in range(WRITES):
            backend.update_policy(at_client)
            backend.update_policy(at_server)


@pytest.mark.parametrize("place", ["node", "pod"])
def test_a_denied_client_stays_so_while_it_moves_between_two_groups(hosts, limits, family, place):
    groups, client = (Group("first"), Group("last")), FAR[family]
    first, last = (rule(RuleAction.DENY, group, name=group.name) for group in groups)
    subject = Subject(((first, *SLOW_TIER, last),))
    backend, state = hosts.restart(), PolicyState()
    table = PodTable(AlwaysAllowed(set(), set()), limits, lambda *_: None)

    def write(step):
        if place == "node":
            backend.update_policy(step)
        else:
            state.apply(step)
            with hosts.pod.entered():
                table.write({"eth0": subject}, state, step.groups)

    write(changes({"dpv0": subject}, {groups[0]: joining(client), groups[1]: joining()}))
    with none_arrives(hosts, family):
        for source, target in [groups, groups[::-1]] * WRITES:
            write(changes(groups={source: leaving(client), target: joining(client)}))


def test_a_denied_packet_stays_so_through_a_restart(hosts, start, family):
    closed = changes({"dpv0": Subject(((*SLOW_TIER, *CLOSED[0]),))})
    hosts.restart().update_policy(closed)
    with none_arrives(hosts, family):
        for _ in range(WRITES):
            start().update_policy(closed)


def write_pod_policy(limits):
    table = PodTable(AlwaysAllowed(set(), set()), limits, lambda *_: None)
    table.write({"eth0": Subject(CLOSED)}, PolicyState(), {})


def write_a_drop(limits):
    rewrite("closed", f"table inet closed {{ {counter('met', 'prerouting', 0, verdict='drop')}\n}}\n")


@pytest.mark.parametrize("write", [write_pod_policy, write_a_drop])
def test_no_packet_passes_between_a_base_chain_and_its_successor(hosts, limits, family, write):
    hosts.restart()
    with hosts.pod.entered():
        write(limits)
    with none_arrives(hosts, family):
        for _ in range(WRITES):
            with delayed(hosts.pod), hosts.pod.entered():
                write(limits)


def test_a_first_packet_is_translated_while_the_service_table_is_repaired(hosts, node, family):
    backend = hosts.restart({key(SERVICE[family], FLOODED): frontend(FAR[family])})
    untranslated = f"{'ip' if family == 4 else 'ip6'} daddr {SERVICE[family]}"
    # Dropped before conntrack has confirmed it, every packet is a first one.
    counters = counter("untranslated", "prerouting", 0, untranslated)
    counters += counter("translated", "prerouting", 1, f"udp dport {PORT}", "drop")
    delay = "".join(f"insert rule inet dataplane translate_arriving {each}\n" for each in MISSES)
    with nft_table(node, counters), flooding(hosts.pod, SERVICE[family], family):
        eventually(lambda: counted(node, "translated"))
        for _ in range(WRITES):
            node.run("nft", "-f", "-", stdin=delay)
            backend.maintain()
        assert counted(node, "untranslated") == 0
    assert not any(backend.observer.totals().drops.values())
