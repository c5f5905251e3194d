"""The policy maps and the programs that read them, against rules read one by one."""

import random
from ipaddress import ip_address, ip_network

import pytest
from pyroute2 import IPRoute
from scapy.layers.inet import TCP
from scapy.layers.inet6 import ICMPv6ND_NA, ICMPv6ND_NS

from dataplane.ebpf import syscall
from dataplane.ebpf.backend import EbpfBackend
from dataplane.ebpf.policy.version import NAMES
from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from dataplane.policy_state import (
    Group,
    Membership,
    Peers,
    PolicyChanges,
    PolicyState,
    PortRange,
    Rule,
    RuleAction,
    Subject,
    network_of,
    prefix_of,
)
from dataplane.state import Endpoint, Protocol
from dataplane.tracing import TraceRequest
from tests.harness.bpf.rig import ADDRESSES, ip

HOSTS = [ip_address(f"{stem}{n}") for stem in ("10.244.2.", "fd00:2::") for n in (2, 3, 4, 9, 17, 33)]
STRANGERS = [ip_address(text) for text in ("10.244.2.200", "fd00:2::200", "203.0.113.10", "2001:db8::10")]
NETWORKS = [
    *("0.0.0.0/0", "10.244.2.0/24", "10.244.2.0/28", "10.244.2.2/31", "10.244.2.9/32"),
    *("::/0", "fd00:2::/64", "fd00:2::/124", "fd00:2::2/127", "fd00:2::9/128"),
]
CANDIDATES = {
    False: [prefix_of(ip_network(host)) for host in HOSTS],
    True: [prefix_of(ip_network(network)) for network in NETWORKS],
}
PORTS = (1, 53, 80, 81, 255, 256, 32767, 32768, 60999, 61000, 65535)
DENY = Rule(RuleAction.DENY, "test", "deny")
NOTHING = PolicyChanges({}, {})


@pytest.fixture
def rig(rig):
    rig.backend.update_policy(NOTHING)
    yield rig
    rig.backend.update_policy(PolicyChanges({}, dict.fromkeys(rig.ports)))


def deny_ingress(rig, audit=False):
    rig.backend.update_policy(PolicyChanges({}, {"pod": Subject(ingress=((DENY,),))}, audit))


def verdict_of(rig, direction, pod, peer, protocol=Protocol.TCP, port=80):
    own = ip_address(getattr(ADDRESSES[peer.version], pod))
    if direction == "egress":
        question = TraceRequest(
            "from_pod", rig.ifindex[pod], Endpoint(own, 999), Endpoint(peer, port), protocol
        )
    else:
        question = TraceRequest(
            "to_pod", rig.ifindex[pod], Endpoint(peer, 999), Endpoint(own, port), protocol
        )
    return rig.backend.tracer.plan(question).policy_verdicts[direction]


def expected_verdict(state, direction, pod, peer, protocol, port):
    def holds(group):
        return group and any(peer in network_of(prefix) for prefix in state.groups[group])

    def matches(rule):
        return (rule.peers is None or any(holds(group) and not holds(but) for group, but in rule.peers)) and (
            rule.ports is None
            or any(p == protocol and first <= port <= last for p, first, last in rule.ports)
        )

    for tier in getattr(state.subjects.get(pod, Subject()), direction):
        rule = next(filter(matches, tier), None)
        if rule and rule.action is not RuleAction.PASS:
            return rule.id, rule.action is RuleAction.DENY
    return 0, False


def random_changes(rng, state):
    def group():
        return Group(f"g{rng.randrange(4)}", rng.random() < 0.4)

    def some(make):
        return tuple(make() for _ in range(rng.randrange(3))) if rng.random() < 0.75 else None

    def rule():
        peers = some(lambda: Peers(group(), group() if rng.random() < 0.3 else None))
        ports = some(lambda: PortRange(rng.choice(list(Protocol)), *sorted(rng.choices(PORTS, k=2))))
        return Rule(rng.choice(list(RuleAction)), "test", str(rng.random()), peers, ports)

    def ruleset():
        return tuple(tuple(rule() for _ in range(rng.randrange(5))) for _ in range(rng.randrange(4)))

    subjects = {
        pod: Subject(ruleset(), ruleset()) if rng.random() < 0.8 else None
        for pod in ("pod", "neighbour")
        if rng.random() < 0.3
    }
    used = sorted({g for each in (state.subjects | subjects).values() if each for g in each.groups})
    groups = dict.fromkeys(state.groups.keys() - set(used))
    for each in used:
        members = state.groups.get(each)
        if members is None or rng.random() < 0.4:
            flipped = set(rng.sample(CANDIDATES[each.of_networks], 3))
            groups[each] = Membership(flipped - (members or set()), flipped & (members or set()))
    return PolicyChanges(groups, subjects)


def sizes(rig):
    return [len(rig.entries(name)) for name in NAMES]


def leftover_port_tables(rig):
    """Those that no row leads to, once the agent has had the time to delete them."""
    for _ in range(2):
        rig.backend.maintain()
    stored = {key["port_table"] for key, _ in rig.entries("policy_rulings")}
    return stored - {table for _, table in rig.entries("policy_tables")}


@pytest.mark.parametrize("seed", range(4))
def test_the_maps_follow_random_changes_and_end_up_empty(rig, seed):
    rng, state, seen = random.Random(seed), PolicyState(), set()
    for _ in range(60):
        changes = random_changes(rng, state)
        state.apply(changes)
        rig.backend.update_policy(changes)
        if rng.random() < 0.5:
            rig.backend.maintain()
        if rng.random() < 0.2:
            assert not leftover_port_tables(rig)
        for _ in range(40):
            case = (
                *(rng.choice(["ingress", "egress"]), rng.choice(["pod", "neighbour"])),
                *(rng.choice(HOSTS + STRANGERS), rng.choice(list(Protocol)), rng.choice(PORTS)),
            )
            expected = expected_verdict(state, *case)
            assert verdict_of(rig, *case) == (*expected, False), case
            seen.add((bool(expected[0]), expected[1]))
    assert len(seen) == 3

    rig.backend.update_policy(PolicyChanges(dict.fromkeys(state.groups), dict.fromkeys(state.subjects)))
    for _ in range(2):
        rig.backend.maintain()
    assert sizes(rig) == [0, 0, 0, 0]
    assert rig.datapath.maps["settings"].get(0)["policy_version"] == 0


def test_a_new_agent_leaves_the_old_rules_in_force_until_it_has_its_own(rig, problems):
    deny_ingress(rig)
    before = sizes(rig)
    with IPRoute() as iproute:
        rig.backend = EbpfBackend(rig.datapath, iproute, problems, Limits(), tcp_idle_timeout=60)
    for port in rig.ports.values():
        rig.backend.add_pod(port)
    rig.backend.maintain()
    assert verdict_of(rig, "ingress", "pod", HOSTS[0]).denies

    rig.backend.update_policy(PolicyChanges({}, {"neighbour": Subject(ingress=((DENY,),))}))
    assert [verdict_of(rig, "ingress", pod, HOSTS[0]).denies for pod in rig.ports] == [False, True]
    assert rig.backend.read_policy_links() == {"neighbour"}
    rig.backend.maintain()
    assert sizes(rig) == before


def test_a_write_that_fails_changes_nothing_and_is_made_up_for(rig, monkeypatch):
    def fail(*_):
        raise OSError(12, "Cannot allocate memory")

    deny_ingress(rig)
    with monkeypatch.context() as patch:
        patch.setattr(syscall, "update_batch", fail)
        with pytest.raises(DataplaneError, match="cannot write the policy maps: Cannot allocate memory"):
            rig.backend.update_policy(PolicyChanges({}, {"pod": None, "neighbour": Subject(((DENY,),))}))
    assert [verdict_of(rig, "ingress", pod, HOSTS[0]).denies for pod in rig.ports] == [True, False]
    rig.backend.maintain()
    assert [verdict_of(rig, "ingress", pod, HOSTS[0]).denies for pod in rig.ports] == [False, True]


def test_a_denied_connection_stops_both_ways_and_goes_on_when_allowed_again(rig, a):
    def both_ways():
        there = rig.run("from_uplink", ip(a.remote, a.pod) / TCP(sport=999, dport=80, flags="A"))
        back = rig.run("from_pod", ip(a.pod, a.remote) / TCP(sport=80, dport=999, flags="A"))
        return there.verdict, back.verdict

    before = rig.backend.observer.totals().denials.get(DENY.id, 0)
    assert both_ways() == ("redirect", "redirect")
    deny_ingress(rig)
    assert both_ways() == both_ways() == ("drop", "drop")
    assert rig.drops() == {"policy_denied": 4}
    assert rig.backend.observer.totals().denials[DENY.id] == before + 4
    deny_ingress(rig, audit=True)
    assert both_ways() == ("redirect", "redirect")


@pytest.mark.parametrize("message", [ICMPv6ND_NS, ICMPv6ND_NA])
def test_an_isolated_pod_may_send_neighbour_discovery_only_to_its_node(rig, message):
    """The stack would route the rest, perhaps out of a VPN's link, which has no hook."""
    a = ADDRESSES[6]
    rig.backend.update_policy(PolicyChanges({}, {"pod": Subject(egress=((DENY,),))}))

    def verdicts(*destinations):
        return {rig.run("from_pod", ip(a.pod, to, ttl=255) / message()).verdict for to in destinations}

    assert verdicts(a.gateway, a.node, "fe80::1", "ff02::1:ff00:1") == {"pass"}
    assert verdicts(a.outsider, a.remote, a.peer, a.neighbour) == {"drop"}


def test_a_denied_connection_that_keeps_resending_never_opens_the_other_way_round(rig, a):
    def segment(source, destination, ports, *numbers):
        flags, seq, ack = numbers
        return ip(source, destination) / TCP(sport=ports[0], dport=ports[1], flags=flags, seq=seq, ack=ack)

    rig.run("from_uplink", segment(a.remote, a.pod, (999, 80), "S", 100, 0))
    rig.run("from_pod", segment(a.pod, a.remote, (80, 999), "SA", 500, 101))
    rig.run("from_uplink", segment(a.remote, a.pod, (999, 80), "A", 101, 501))
    data = segment(a.pod, a.remote, (80, 999), "A", 501, 101) / b"unanswered"
    assert rig.run("from_pod", data).verdict == "redirect"
    deny_ingress(rig)
    for _ in range(7):
        assert rig.survives(120)
        assert rig.run("from_pod", data).verdict == "drop"
