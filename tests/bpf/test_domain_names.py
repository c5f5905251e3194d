"""What the programs learn from DNS replies, with no agent running."""

import random
import time
from ipaddress import ip_address
from itertools import count, pairwise

import dns.message
import dns.name
import dns.rrset
import pytest
from scapy.layers.inet import TCP, UDP

from dataplane.addresses import address_text
from dataplane.dns.cache import Cache
from dataplane.dns.learner import Learner
from dataplane.dns.names import ResolvedNames
from dataplane.domain_names import Learned, covers
from dataplane.layout import CONSTANTS
from dataplane.limits import Limits
from dataplane.policy.names.answers import learn_from
from dataplane.policy_state import PolicyChanges, PortRange, Rule, RuleAction, Subject
from dataplane.state import Protocol
from tests.harness.bpf.rig import ADDRESSES, ip
from tests.harness.flow_records import decoded

PATTERNS = ("api.example.test", "*.cdn.test", "*.eu.cdn.test")
DNS = Rule(
    RuleAction.ALLOW, "test", "dns", ports=(PortRange(Protocol.UDP, 53, 53), PortRange(Protocol.TCP, 53, 53))
)
NAMES = Rule(RuleAction.ALLOW, "test", "names", (), (PortRange(Protocol.TCP, 443, 443),), PATTERNS)
DENY = Rule(RuleAction.DENY, "test", "deny")
PORTS = count(2000)


def enforce(rig, *rules):
    rig.backend.update_policy(
        PolicyChanges({}, dict.fromkeys(rig.ports, Subject(egress=((DNS, *rules, DENY),))))
    )


def forget(rig):
    learned = rig.datapath.maps["learned"]
    learned.delete_all([key for key, _ in learned.raw_items()])


@pytest.fixture
def rig(rig):
    rig.backend.learned_addresses.set_servers([ip_address(a.remote) for a in ADDRESSES.values()], 60)
    enforce(rig, NAMES)
    yield rig
    rig.backend.update_policy(PolicyChanges({}, dict.fromkeys(rig.ports)))
    forget(rig)


def reply_to(name, *records, kind="A"):
    """Each record is an owner, its data, and optionally its TTL."""
    reply = dns.message.make_response(dns.message.make_query(name, kind))
    for owner, data, *ttl in records:
        record_type = "AAAA" if ":" in data else "A" if data[0].isdigit() else "CNAME"
        reply.answer.append(
            dns.rrset.from_text(
                f"{owner}.", *(ttl or [30]), "IN", record_type, data + "." * (record_type == "CNAME")
            )
        )
    return reply.to_wire(max_size=65535, want_shuffle=False)


def give(rig, a, message, server=None):
    port, server = next(PORTS), server or a.remote
    rig.run("from_pod", ip(a.pod, server) / UDP(sport=port, dport=53) / b"query")
    # As one that the stack has put together, it may exceed the MTU.
    assert (
        rig.run("from_uplink", ip(server, a.pod) / UDP(sport=53, dport=port) / message).verdict == "redirect"
    )


def held(rig, link="pod"):
    return {
        (each.pattern, address_text(each.address))
        for each in rig.backend.learned_addresses.read(link, PATTERNS)
    }


def passes(rig, a, pod="pod", port=443, source_port=None, flags="S"):
    segment = TCP(sport=source_port or next(PORTS), dport=port, flags=flags)
    return rig.run("from_pod", ip(getattr(a, pod), a.outsider) / segment, pod).verdict != "drop"


def outsider(a, name="api.example.test", ttl=30):
    return reply_to(name, (name, a.outsider, ttl), kind="AAAA" if ":" in a.outsider else "A")


def test_a_reply_opens_its_address_to_its_pod_on_the_rules_ports(rig, a):
    give(rig, a, outsider(a), server=a.peer)
    assert not passes(rig, a)
    give(rig, a, outsider(a, "API.Example.TEST"))
    assert (passes(rig, a), passes(rig, a, port=80), passes(rig, a, "neighbour")) == (True, False, False)
    assert {record.rule for record in decoded(rig.backend.observer.open_flows())} == {
        0,
        NAMES.id_for(PATTERNS[0]),
    }


def test_an_earlier_denial_wins_and_the_rules_of_wider_patterns_count(rig, a):
    wide, narrow = (
        NAMES._replace(domain_names=("*.cdn.test",)),
        NAMES._replace(ports=(PortRange(Protocol.TCP, 1, 2),)),
    )
    enforce(rig, DENY._replace(name="first", ports=(PortRange(Protocol.TCP, 1, 1),)), narrow, wide)
    give(rig, a, outsider(a, "x.eu.cdn.test"))
    assert [passes(rig, a, port=port) for port in (1, 2, 443, 80)] == [False, True, True, False]


def test_an_open_connection_outlives_the_address_but_not_the_rule(rig, a):
    give(rig, a, outsider(a))
    assert passes(rig, a, source_port=1000)
    forget(rig)
    enforce(rig, NAMES._replace(name="renamed", domain_names=(*PATTERNS, "more.test")))
    assert (passes(rig, a), passes(rig, a, source_port=1000, flags="A")) == (False, True)
    enforce(rig, NAMES._replace(domain_names=PATTERNS[1:]))
    assert not passes(rig, a, source_port=1000, flags="A")


def test_an_address_lasts_for_the_chains_least_ttl_but_at_least_the_minimum(rig, a):
    chain = ("x.cdn.test", "edge.test", 500), ("edge.test", "192.0.2.2", 900)
    for message in (reply_to("x.cdn.test", ("x.cdn.test", "192.0.2.1", 0)), reply_to("x.cdn.test", *chain)):
        give(rig, a, message)
    entries = sorted(rig.backend.learned_addresses.read("pod", PATTERNS))
    assert [each.expires - time.monotonic() for each in entries] == [
        pytest.approx(n, abs=20) for n in (60, 500)
    ]
    address = ip_address(a.outsider).packed.rjust(6, b"\xff").rjust(16, b"\0")
    rig.backend.learned_addresses.add([Learned("pod", PATTERNS[0], address, int(time.monotonic()) - 1)])
    assert (PATTERNS[0], a.outsider) in held(rig) and not passes(rig, a)


def test_an_answer_from_the_cache_teaches_too(rig, a):
    cache = Cache(rig.backend.dns_cache, 3600, is_shared=True)
    cache.set_servers([ip_address(a.remote)])
    query = dns.message.from_wire(outsider(a)).question[0]
    asked = dns.message.make_query(query.name, query.rdtype)
    try:
        rig.run("from_pod", ip(a.pod, a.remote) / UDP(sport=1053, dport=53) / asked.to_wire())
        reply = asked.to_wire()[:2] + outsider(a)[2:]
        rig.run("from_uplink", ip(a.remote, a.pod) / UDP(sport=53, dport=1053) / reply)
        Learner(ResolvedNames(None, Limits()), cache, Limits()).take(rig.backend.dns_tap.take_replies())
        assert not passes(rig, a, "neighbour")
        hit = rig.run("from_pod", ip(a.neighbour, a.remote) / UDP(dport=53) / asked.to_wire(), "neighbour")
        assert hit.packet.dst == a.neighbour and passes(rig, a, "neighbour")
    finally:
        cache.set_servers([])


def test_over_tcp_only_what_begins_a_message_is_read_as_one(rig, a):
    def framed(name, address):
        message = reply_to(name, (name, address))
        return len(message).to_bytes(2, "big") + message

    enforce(rig)  # the connection is older than the rule
    rig.run("from_pod", ip(a.pod, a.remote) / TCP(sport=1053, dport=53))
    inner = framed("x.cdn.test", "192.0.2.66")
    segments = [
        framed("a.cdn.test", "192.0.2.1") + framed("b.cdn.test", "192.0.2.2"),
        len(inner).to_bytes(2, "big"),
        inner,
    ]
    sequence = 2**32 - 30
    for flags, data in (
        ("SA", b""),
        *(("A", each) for each in (*segments, framed("c.cdn.test", "192.0.2.3"))),
    ):
        rig.run(
            "from_uplink", ip(a.remote, a.pod) / TCP(sport=53, dport=1053, flags=flags, seq=sequence) / data
        )
        sequence = (sequence + (len(data) or 1)) % 2**32
        enforce(rig, NAMES)
    assert held(rig) == {("*.cdn.test", f"192.0.2.{number}") for number in (1, 2, 3)}


def test_endless_addresses_take_bounded_room_of_their_own_pod_and_the_newest_work(rig):
    a, room = ADDRESSES[4], CONSTANTS["LEARNED_BUCKETS"] * CONSTANTS["LEARNED_WAYS"]
    kept = Learned("neighbour", PATTERNS[0], bytes(15) + b"\1", int(time.monotonic()) + 5)
    rig.backend.learned_addresses.add([kept])
    head = reply_to("s3.cdn.test")
    for number in range(160):
        records = (
            b"\xc0\x0c\0\1\0\1" + (100 + number).to_bytes(4, "big") + bytes([0, 4, 11, 0, number, n])
            for n in range(80)
        )
        give(rig, a, head[:7] + b"\x50" + head[8:] + b"".join(records))
    found = held(rig)
    assert 0.9 * room < len(found) <= room
    assert found >= {("*.cdn.test", f"11.0.{number}.{n}") for number in range(130, 160) for n in range(80)}
    assert rig.backend.learned_addresses.read("neighbour", PATTERNS) == [kept]


def expected_of(message):
    """By dnspython's reading of a well-formed reply."""
    reply = dns.message.from_wire(message)
    chain = reply.resolve_chaining()
    names = [reply.question[0].name, *(each[0].target for each in chain.cnames)]
    texts = (".".join(label.decode().lower().replace(".", "?") for label in name[:-1]) for name in names)
    best = {max((each for each in PATTERNS if covers(each, text)), key=len, default=None) for text in texts}
    return {(pattern, record.address) for pattern in best - {None} for record in chain.answer or ()}


def by_the_agent(message):
    return {(each.pattern, address_text(each.address)) for each in learn_from(message, "pod", PATTERNS, 0, 0)}


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.long) for each in (1, 2, 3))])
def test_the_programs_and_the_agent_read_replies_as_dnspython_does(rig, seed):
    chance, outcomes = random.Random(seed), set()
    names = [
        *("api.example.test", "Api.EXAMPLE.test", "xapi.example.test", "x.api.example.test", "example.test"),
        *(
            "cdn.test",
            "eu.cdn.test",
            "a.b.eu.cdn.test",
            "xcdn.test",
            "x\\.cdn.test",
            "x\\003cdn.test",
            "cdn.test.evil",
        ),
        ".".join(["x" * 63] * 3 + ["y" * 52, "cdn.test"]),
    ]
    for _ in range(80):
        kind, chain = chance.choice(["A", "AAAA"]), chance.sample(names[:1] + names[2:], chance.randint(1, 4))
        stem, stray = (
            "192.0.2." if kind == "A" else "2001:db8::",
            chain.pop() if len(chain) > 1 else "stray.cdn.test",
        )
        records = [*pairwise(chain), (stray, f"{stem}99")]
        records += ((chain[-1].swapcase(), f"{stem}{number}") for number in range(1, chance.randint(2, 4)))
        message = reply_to(chain[0], *records, kind=kind)
        expected = expected_of(message)
        give(rig, ADDRESSES[4], message)
        assert by_the_agent(message) == expected, message
        assert held(rig) == expected or (
            len({pattern for pattern, _ in expected}) > 2 and held(rig) < expected
        )
        outcomes.add(len({pattern for pattern, _ in expected}))
        forget(rig)
        damaged = bytearray(message[: chance.choice([None, chance.randrange(len(message))])])
        for _ in range(2 if damaged else 0):
            damaged[chance.randrange(len(damaged))] = chance.choice([0, 1, 5, 12, 0xC0, 0xFF])
        give(rig, ADDRESSES[4], bytes(damaged))
        assert held(rig) <= by_the_agent(bytes(damaged)), damaged
        forget(rig)
    assert outcomes >= {0, 1, 2}


def test_the_agent_follows_records_in_any_order():
    message = reply_to(
        "x.cdn.test", ("last.test", "192.0.2.1"), ("next.test", "last.test"), ("x.cdn.test", "next.test")
    )
    assert by_the_agent(message) == {("*.cdn.test", "192.0.2.1")}
