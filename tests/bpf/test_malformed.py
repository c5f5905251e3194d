"""Seeded damage to packets of every shape, at every program."""

import errno
import random
import re
import struct
from collections import Counter
from dataclasses import replace
from ipaddress import ip_address
from typing import NamedTuple

import dns.message
import dns.rrset
import pytest
from scapy.layers.inet import TCP, UDP
from scapy.layers.l2 import Ether

from dataplane.dns.cache import Cache
from dataplane.dns.learner import Learner
from dataplane.dns.names import ResolvedNames
from dataplane.ebpf import syscall
from dataplane.ebpf.sweep import sweep
from dataplane.layout import ENUMS, TYPES
from dataplane.limits import Limits
from dataplane.policy_state import PolicyChanges, PortRange, Rule, RuleAction, Subject
from dataplane.state import Protocol
from tests.harness.bpf.frames import ARP, ETHERNET, damaged, packets, read
from tests.harness.bpf.rig import LIMITS, ROUTER_MAC, UPLINK_MAC, VERDICTS, ip

pytestmark = pytest.mark.long

ROUNDS = 4000
OPEN, CLOSED = 8080, 22
ONLY_THE_OPEN_PORT = (
    (
        Rule(RuleAction.ALLOW, "test", "open", None, tuple(PortRange(each, OPEN, OPEN) for each in Protocol)),
        Rule(RuleAction.DENY, "test", "rest"),
    ),
)
ICMP_ERRORS = {False: (3, 11, 12), True: range(128)}
DISCOVERY = (130, 131, 132, 133, 135, 136, 143)


class Result(NamedTuple):
    """`reason` is that of a drop or a refusal."""

    verdict: str
    frame: bytes
    reason: str | None


@pytest.fixture
def guarded(rig, a):
    """`neighbour` takes only the open port, and `pod` may dial only that and DNS."""
    dns_too = (
        (
            Rule(RuleAction.ALLOW, "test", "dns", None, (PortRange(Protocol.UDP, 53, 53),)),
            *ONLY_THE_OPEN_PORT[0],
        ),
    )
    subjects = {"neighbour": Subject(ingress=ONLY_THE_OPEN_PORT), "pod": Subject(egress=dns_too)}
    rig.backend.update_policy(PolicyChanges({}, subjects))
    for address in (a.service, a.node):
        rig.serve(address, 80, (a.neighbour, OPEN))
        rig.serve(address, 81, (a.neighbour, CLOSED))
        rig.serve(address, 82, (a.remote, OPEN))
    yield rig
    check_nothing_is_left(rig)
    for port, backend in ((80, a.neighbour), (82, a.remote)):
        sent = rig.run("from_pod", ip(a.pod, a.service) / TCP(dport=port))
        assert sent.frame[ETHERNET:] == bytes(ip(a.pod, backend, 63) / TCP(dport=OPEN))
    rig.backend.update_policy(PolicyChanges({}, dict.fromkeys(subjects)))


def check_nothing_is_left(rig):
    """Each flow has both of its keys, and no slot or key outlasts them."""
    flows = dict(rig.entries("flows"))
    keys = [side["key"] for flow in flows.values() for side in flow["sides"]]
    assert sorted(map(str, keys)) == sorted(str(key) for key in rig.flow_keys())
    for slot in flows:
        rig.age(slot, seconds=10**7)
    assert sweep(rig.datapath) == 0
    assert rig.flow_keys() == rig.entries("flows_extra") == rig.entries("flow_shares") == []
    assert {flow["state"] for _, flow in rig.datapath.maps["flows"].items()} == {"free"}


def framed(packet):
    return bytes(Ether(src=ROUTER_MAC, dst=UPLINK_MAC) / packet)


def mutants(seed, originals, rounds=ROUNDS):
    """Some stay whole, so that the others meet open flows and known fragments."""
    rng, frames = random.Random(seed), list(map(framed, originals))
    for _ in range(rounds):
        frame = rng.choice(frames)
        yield frame if rng.random() < 0.1 else damaged(rng, frame)


def drop_counts(rig):
    return [sum(memoryview(counts).cast("Q")) for _, counts in rig.datapath.maps["drops"].raw_items()]


def run(rig, program, frame, link, came_by=None):
    """None if the kernel will not run a frame that is this short. A drop must have exactly one reason."""
    context = struct.pack("36xII148x", rig.ifindex[came_by] if came_by else 0, rig.ifindex[link])
    before = drop_counts(rig)
    try:
        result = syscall.test_run(rig.datapath.programs[program].descriptor, frame, context=context)
    except OSError as error:
        assert error.errno == errno.EINVAL and len(frame) < ETHERNET + 40
        return None
    counted = zip(ENUMS["drop_reason"], before, drop_counts(rig), strict=False)
    reasons = [reason for reason, old, new in counted for _ in range(new - old)]
    verdict = VERDICTS[result.verdict]
    assert len(reasons) in {"pass": (0,), "drop": (1,), "redirect": (0, 1)}[verdict], frame.hex()
    assert reasons != ["internal"], frame.hex()
    if reasons and verdict == "redirect":
        assert read(result.packet).destination == read(frame).source, "a refusal goes to the sender"
    return Result(verdict, result.packet, next(iter(reasons), None))


def stays_on_its_link(seen):
    """What no router has forwarded, by its hop limit or its address."""
    is_discovery = ":" in seen.source and seen.icmp_type in DISCOVERY
    return is_discovery and (seen.hop_limit == 255 or ip_address(seen.destination).is_multicast)


def check_is_allowed(frame, ports=(OPEN,)):
    """ICMP errors and later fragments pass only as part of an allowed flow, which they do not show."""
    seen = read(frame)
    assert seen, f"an unreadable packet has passed: {frame.hex()}"
    if seen.transport is not None and seen.icmp_type not in ICMP_ERRORS[":" in seen.source]:
        assert seen.ports and seen.ports[1] in ports, f"{seen} has passed: {frame.hex()}"


def routed_by_the_stack(frame):
    """The frame as the node sends it on, or None where the kernel would not."""
    seen = read(frame)
    if not seen or seen.hop_limit <= 1:
        return None
    at = ETHERNET + (7 if ":" in seen.source else 8)
    return frame[:at] + bytes([seen.hop_limit - 1]) + frame[at + 1 :]


def follow(rig, a, result, came_by):
    """Through the stack too, if that is its way. Gives the frame that leaves the node's hands, if any."""
    if result.reason:
        return None
    if result.verdict == "redirect":
        return result.frame
    if not (onward := routed_by_the_stack(result.frame)):
        return None
    destination = read(onward).destination
    if destination == a.neighbour:
        second = run(rig, "to_pod", onward, "neighbour", came_by)
    elif destination in (a.remote, a.outsider):
        second = run(rig, "to_uplink", onward, "eth0", came_by)
    else:
        return None
    return None if second.reason else second.frame


def test_a_pod_gets_past_neither_the_source_check_nor_its_policy(guarded, a):
    targets = [(to, port) for to in (a.neighbour, a.remote, a.outsider) for port in (OPEN, CLOSED)]
    targets += [(a.service, port) for port in (80, 81, 82)]
    originals = [each for target in targets for each in packets(a.pod, *target)]
    originals += packets(a.neighbour, a.remote, OPEN)
    outcomes = Counter()
    for frame in mutants(1, originals, 2 * ROUNDS):
        if not (result := run(guarded, "from_pod", frame, "pod")) or frame[12:14] == ARP:
            continue
        outcomes[result.reason] += 1
        if not result.reason:
            seen = read(frame)
            assert seen, f"an unreadable packet has passed: {frame.hex()}"
            is_own = ip_address(seen.source).is_link_local or ip_address(seen.source).is_unspecified
            assert seen.source == a.pod or (is_own and stays_on_its_link(seen)), frame.hex()
        if leaving := follow(guarded, a, result, "pod"):
            check_is_allowed(leaving, (OPEN, 53))
    assert {None, "malformed", "unsupported_protocol", "spoofed_source", "policy_denied"} <= outcomes.keys()
    assert outcomes[None] > ROUNDS / 10


def test_nothing_from_the_network_gets_past_a_pods_policy(guarded, a):
    targets = [(a.neighbour, OPEN), (a.neighbour, CLOSED), *((a.node, port) for port in (22, 80, 81, 82))]
    originals = [each for source in (a.remote, a.outsider) for to in targets for each in packets(source, *to)]
    arrived = denied = 0
    for frame in mutants(2, originals, 2 * ROUNDS):
        if not (result := run(guarded, "from_uplink", frame, "eth0", "eth0")):
            continue
        denied += result.reason == "policy_denied"
        if not read(frame):
            assert result == ("pass", frame, None), f"what cannot be read is the stack's: {frame.hex()}"
        elif (leaving := follow(guarded, a, result, "eth0")) and read(leaving).destination == a.neighbour:
            check_is_allowed(leaving)
            arrived += 1
    assert min(arrived, denied) > ROUNDS / 20


def test_nothing_that_the_node_forwards_gets_past_a_pods_policy(guarded, a):
    outcomes = Counter()
    for frame in mutants(
        3, [each for port in (OPEN, CLOSED) for each in packets(a.outsider, a.neighbour, port)]
    ):
        if not (result := run(guarded, "to_pod", frame, "neighbour", "eth0")) or frame[12:14] == ARP:
            continue
        outcomes[result.reason] += 1
        seen = read(frame)
        if not result.reason and not (seen and (seen.destination != a.neighbour or stays_on_its_link(seen))):
            assert result.frame == frame
            check_is_allowed(frame)
    assert {None, "malformed", "policy_denied"} <= outcomes.keys()


@pytest.mark.parametrize(("program", "link"), [("to_uplink", "eth0"), ("to_loopback", "lo")])
def test_the_nodes_own_packets_are_changed_only_if_they_are_for_a_service(guarded, a, program, link):
    targets = [(a.outsider, 22), (a.node, 22), (a.node, 80), (a.service, 80), (a.service, 82)]
    translated = 0
    for frame in mutants(4, [each for target in targets for each in packets(a.node, *target)]):
        if not (result := run(guarded, program, frame, link)):
            continue
        seen = read(frame)
        if not seen or (seen.source == a.node and seen.destination not in (a.node, a.service)):
            assert result == ("pass", frame, None), frame.hex()
        elif result.verdict == "redirect" and not result.reason and read(result.frame) != seen:
            assert read(result.frame).destination in (a.neighbour, a.remote, a.node), frame.hex()
            translated += 1
    assert translated > ROUNDS / 50


def test_xdp_leaves_a_frame_alone_or_does_what_tc_does(guarded, a):
    sent_on = 0
    for frame in mutants(5, packets(a.outsider, a.node, 82)):
        if not (by_tc := run(guarded, "from_uplink", frame, "eth0", "eth0")):
            continue
        by_xdp = guarded.run_xdp(frame)
        if by_xdp.verdict == "pass":
            assert by_xdp.frame == frame
        else:
            assert read(frame) and by_xdp == by_tc[:2], frame.hex()
            sent_on += 1
    assert sent_on > ROUNDS / 50


def test_damage_during_an_upgrade_passes_no_policy_and_loses_no_flow(start, a):
    """The old hooks hand each packet to the new programs, which fetch its flow from the previous table."""

    def serving(limits):
        rig = start(limits)
        rig.backend.update_policy(PolicyChanges({}, {"neighbour": Subject(ingress=ONLY_THE_OPEN_PORT)}))
        rig.serve(a.service, 80, (a.neighbour, OPEN))
        return rig

    def births(rig):
        return {(str(flow["sides"][0]["key"]), flow["started"]) for _, flow in rig.entries("flows")}

    old = serving(LIMITS)
    originals = [ip(a.pod, a.service) / UDP(sport=port, dport=80) / bytes(24) for port in range(1000, 1050)]
    for packet in originals:
        old.run("from_pod", packet)
    for slot, _ in old.entries("flows"):
        old.age(slot, seconds=-3600)  # on a busy machine, the next load takes longer than a UDP flow lasts
    before = births(old)
    assert len(before) == len(originals)

    new = serving(replace(LIMITS, flows=2 * ROUNDS))
    new.datapath.take_over()
    outcomes = Counter()
    for frame in mutants(9, [*originals, *packets(a.pod, a.neighbour, CLOSED)], ROUNDS // 2):
        if not (result := run(old, "from_pod", frame, "pod")) or frame[12:14] == ARP:
            continue
        outcomes[result.reason] += 1
        if (leaving := follow(old, a, result, "pod")) and read(leaving).destination == a.neighbour:
            outcomes["delivered"] += 1
            check_is_allowed(leaving)
    assert {"delivered", "malformed", "policy_denied"} <= outcomes.keys()

    new.datapath.drop_other_loads()
    assert before <= births(new)
    check_nothing_is_left(new)


@pytest.fixture
def cache(guarded, a):
    """For the server `remote`."""
    cache = Cache(guarded.backend.dns_cache, max_ttl=3600)
    cache.set_servers([ip_address(a.remote)])
    guarded.backend.dns_tap.take_replies()
    yield cache
    cache.set_servers([])


def exchange(a, name, number, port):
    """A query from `pod`, and the server's reply."""
    query = dns.message.make_query(name, "A", id=number)
    reply = dns.message.make_response(query)
    reply.answer.append(dns.rrset.from_text(name, 3600, "IN", "A", "192.0.2.1"))
    return (
        framed(ip(a.pod, a.remote) / UDP(sport=port, dport=53) / query.to_wire()),
        framed(ip(a.remote, a.pod) / UDP(sport=53, dport=port) / reply.to_wire()),
    )


def test_the_cache_answers_only_the_question_that_it_has_learned(guarded, a, cache):
    query, reply = exchange(a, "known.example.", 1, port=1053)
    run(guarded, "from_pod", query, "pod")
    run(guarded, "from_uplink", reply, "eth0")
    Learner(ResolvedNames(None, Limits()), cache, Limits()).take(guarded.backend.dns_tap.take_replies())
    rng, hits, question = random.Random(6), 0, read(query).transport[10:]
    for _ in range(ROUNDS):
        result = run(guarded, "from_pod", frame := damaged(rng, query), "pod")
        if result and not result.reason and (back := read(result.frame)) and back.destination == a.pod:
            asked = read(frame)
            if asked.destination != a.pod:
                assert (asked.source, asked.destination, asked.ports[1]) == (a.pod, a.remote, 53)
                assert asked.transport[10:].lower() == question, frame.hex()
                assert dns.message.from_wire(back.transport[8:]).answer[0][0].address == "192.0.2.1"
                hits += 1
    assert hits > ROUNDS / 50


def test_only_the_servers_reply_to_a_real_question_is_offered_to_the_cache(guarded, a, cache):
    rng, offered = random.Random(7), 0
    for number in range(2, 400):  # fewer than a pod's allowance of replies in a second
        query, reply = exchange(a, f"name-{number}.example.", number, port=5353)
        run(guarded, "from_pod", query, "pod")
        for forger in ("pod", "neighbour"):
            for forged in (reply, damaged(rng, reply)):
                run(guarded, "from_pod", forged, forger)
        assert not any(each.query for each in guarded.backend.dns_tap.take_replies())
        run(guarded, "from_uplink", frame := damaged(rng, reply), "eth0")
        for each in guarded.backend.dns_tap.take_replies():
            if each.query:
                seen = read(frame)
                assert (seen.source, seen.destination, seen.ports) == (a.remote, a.pod, (53, 5353))
                assert each.message == seen.transport[8:]
                asked = dns.message.from_wire(cache.kernel.query_of(each.query).message).question[0].name
                assert str(asked) == f"name-{int.from_bytes(each.message[:2], 'big')}.example."
                Learner(ResolvedNames(None, Limits()), cache, Limits()).take([each])
                offered += 1
    assert offered > 40
    assert all(re.fullmatch(r"name-\d+\.example", entry["name"]) for entry in cache.describe())


@pytest.mark.parametrize("program", ["trace", "describe_slot"])
def test_no_request_makes_an_inspecting_program_write_a_map(guarded, a, program):
    def contents():
        names = ("flows", "flow_index", "flow_cursor", "affinities", "drops", "denials", "traffic")
        return [list(guarded.datapath.maps[name].raw_items()) for name in names]

    guarded.run("from_pod", ip(a.pod, a.service) / TCP(dport=80))
    asked = {"source": ip_address(a.pod), "destination": ip_address(a.service), "destination_port": 80}
    asked |= {"protocol": 6, "ipv6": ":" in a.pod}
    whole = {
        "trace": TYPES["struct trace_request"].encode({"tuple": asked, "hook": "from_pod"}),
        "describe_slot": TYPES["struct describe_request"].encode({"slot": guarded.entries("flows")[0][0]}),
    }[program]
    rng, before, verdicts = random.Random(8), contents(), set()
    context = struct.pack("40xI148x", guarded.ifindex["pod"])
    for _ in range(ROUNDS // 4):
        request = damaged(rng, whole[:64], ETHERNET).ljust(ETHERNET + 40, b"\0") + whole[64:]
        result = syscall.test_run(guarded.datapath.programs[program].descriptor, request, context=context)
        verdicts.add(result.verdict)
    assert verdicts == {0, 2}
    assert contents() == before
