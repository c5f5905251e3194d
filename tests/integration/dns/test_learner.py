"""The agent's side, fed with replies that no sound server would send."""

import itertools
import random
import time

import dns.flags
import dns.message
import dns.rdata
import dns.rrset
import pytest

from dataplane.addresses import encode_address, parse_address
from dataplane.backend_dns import DnsQuery, DnsReply, LookupTimes, StoredAnswer
from dataplane.dns import learner
from dataplane.dns.cache import Cache
from dataplane.dns.learner import Learner
from dataplane.dns.messages import Resolution, answer_of, lifetime_of, name_id, resolution_of
from dataplane.dns.names import ResolvedNames
from dataplane.limits import Limits

POD, OTHER_POD, TARGET = (encode_address(parse_address(f"10.0.0.{n}")) for n in (1, 2, 3))
EVERY_POD = bytes(len(POD))


class Kernel:
    """A key is a query, after the address of the pod that it is for."""

    capacity = 40

    def __init__(self):
        self.answers, self.spans = {}, {}

    def query_of(self, key):
        return DnsQuery(parse_address("10.96.0.10"), key[len(POD) :], is_shared=key.startswith(EVERY_POD))

    def put(self, key, answer, learned, expires):
        self.answers[key] = StoredAnswer(key, answer.header, answer.records, expires)
        return True

    def delete(self, key):
        self.answers.pop(key, None)

    def stored(self):
        return list(self.answers.values())

    def hits(self, client, name_id):
        return self.spans.get((client, name_id))


def conversation(name="www.test."):
    asked = dns.message.make_query(name, "A", id=0, use_edns=0)
    reply = dns.message.make_response(asked)
    reply.answer += [
        dns.rrset.from_text(name, 30, "IN", "CNAME", "edge.test."),
        dns.rrset.from_text("edge.test.", 60, "IN", "A", "10.0.0.3", "10.0.0.4"),
    ]
    return asked, reply


def passing(client, asked, wire):
    return DnsReply(time.monotonic_ns(), client, wire, client + asked.to_wire())


UNLIMITED = Limits(dns_cpu_percent=100_000, dns_pod_cpu_percent=100_000)


def learner_of(cache, limits=UNLIMITED):
    return Learner(ResolvedNames(None, limits), cache, limits)


def test_mangled_replies_crash_nothing_and_leave_only_sound_entries(caplog):
    caplog.set_level("DEBUG")
    chance, cache = random.Random(1), Cache(Kernel(), max_ttl=60)
    taking, learned = learner_of(cache), 0
    asked, reply = conversation()
    for _ in range(1000):
        wire = bytearray(reply.to_wire(want_shuffle=False))
        for _ in range(chance.randrange(1, 4)):
            wire[chance.randrange(len(wire))] = chance.choice(
                [0, 1, 5, 6, 12, 28, 41, 0xC0, chance.randrange(256)]
            )
        taking.take([passing(POD, asked, bytes(wire[: chance.randrange(12, 4 * len(wire))]))])
        assert [entry["name"] for entry in cache.describe()] in ([], ["www.test"])
        learned += cache.flush()
    assert 0 < learned < 1000
    assert caplog.records == []


@pytest.mark.parametrize("flag", [dns.flags.CD, dns.flags.AD, dns.flags.RD, dns.flags.QR, dns.flags.TC])
def test_a_reply_to_another_query_is_not_cached(flag):
    asked, reply = conversation()
    assert lifetime_of(asked, reply) == 30
    assert lifetime_of(asked, conversation("other.test.")[1]) == 0
    reply.flags ^= flag
    assert lifetime_of(asked, reply) == 0


def test_one_pod_fills_only_its_share_and_all_pods_only_the_map():
    kernel = Kernel()
    taking = learner_of(Cache(kernel, max_ttl=60))

    def ask(client, name):
        asked, reply = conversation(name)
        taking.take([passing(client, asked, reply.to_wire())])
        return client + asked.to_wire()

    in_use = ask(OTHER_POD, "real.test.")
    for number in range(100):
        ask(POD, f"n{number}.test.")
    assert in_use in kernel.answers and len(kernel.answers) == 1 + kernel.capacity // 4
    for number in range(100):
        ask(bytes([number + 1]) * 16, f"m{number}.test.")
    assert len(kernel.answers) == kernel.capacity


def test_what_earlier_programs_would_share_is_not_learned():
    kernel, (asked, reply) = Kernel(), conversation()
    shared = DnsReply(time.monotonic_ns(), POD, reply.to_wire(), EVERY_POD + asked.to_wire())
    learner_of(Cache(kernel, max_ttl=60)).take([shared])
    assert not kernel.answers
    learner_of(Cache(kernel, max_ttl=60, is_shared=True)).take([shared])
    assert kernel.answers


def test_a_hit_credits_a_pod_with_no_other_pod_s_answer():
    kernel, (asked, reply) = Kernel(), conversation()
    names = ResolvedNames(kernel, Limits())
    Learner(names, Cache(kernel, max_ttl=60), UNLIMITED).take([passing(POD, asked, reply.to_wire())])
    names.note_departure(POD, departed := time.monotonic_ns())
    for client in (POD, OTHER_POD):  # both have since been given another address for the name
        kernel.spans[client, name_id("www.test")] = LookupTimes(departed + 1, departed + 2)
    assert names.name_for(POD, TARGET, departed - 1) == "www.test"
    assert [names.name_for(client, TARGET, departed + 3) for client in (POD, OTHER_POD)] == [None, None]


def test_a_pod_whose_replies_are_costly_uses_only_its_own_budget(monkeypatch):
    monkeypatch.setattr(learner.time, "monotonic", lambda: 5.0)
    monkeypatch.setattr(learner.time, "thread_time", itertools.count(step=0.4).__next__)
    kernel = Kernel()
    taking = learner_of(Cache(kernel, max_ttl=60), Limits())
    for number, client in enumerate([POD] * 30 + [OTHER_POD]):
        asked, reply = conversation(f"n{number}.test.")
        taking.take([passing(client, asked, reply.to_wire())])
    assert len(kernel.answers) == 2


def answered(name, rdclass, kind, data):
    asked = dns.message.make_query(name, kind, rdclass)
    reply = dns.message.make_response(asked)
    reply.find_rrset(reply.answer, asked.question[0].name, rdclass, kind, create=True).add(
        dns.rdata.from_text(rdclass, kind, data), 30
    )
    return asked, reply


def test_an_address_of_another_class_names_nothing():
    assert resolution_of(answered("a.test.", "CH", "A", "b.test. 7")[1]) is None


def test_srv_targets_are_not_compressed():
    assert b"\1b\4test\0" in answer_of(*answered("a.test.", "IN", "SRV", "0 0 80 b.test.")).records


def resolved(name):
    return Resolution(name, [parse_address("10.0.0.3")])


def test_a_client_is_credited_with_the_name_that_it_was_using():
    names = ResolvedNames(None, Limits())
    for name, when in (("old", 100), ("used", 200), ("used", 300)):
        names.note_reply(POD, resolved(name), when)
    for number in range(50):
        names.note_reply(OTHER_POD, resolved(f"n{number}"), 250)
    assert [names.name_for(POD, TARGET, when) for when in (50, 199, 201, 400)] == [
        "old",
        "old",
        "used",
        "used",
    ]
    names.note_departure(POD, 500)
    assert [names.name_for(POD, TARGET, when) for when in (400, 600)] == ["used", None]


def test_a_hit_counts_as_a_lookup():
    kernel = Kernel()
    names = ResolvedNames(kernel, Limits())
    names.note_shared(resolved("shared"))
    kernel.spans[POD, name_id("shared")] = LookupTimes(100, 200)
    assert [names.name_for(client, TARGET, 250) for client in (POD, OTHER_POD)] == ["shared", None]


def test_a_hit_at_a_pods_other_address_counts_unless_an_earlier_pod_made_it():
    kernel, other = Kernel(), parse_address("fd00::1")
    names = ResolvedNames(kernel, Limits(), lambda client: [other] if client == POD else [])
    names.note_shared(resolved("shared"))
    kernel.spans[encode_address(other), name_id("shared")] = LookupTimes(100, 200)
    assert [names.name_for(client, TARGET, 300) for client in (POD, OTHER_POD)] == ["shared", None]
    names.note_departure(encode_address(other), 250)
    assert names.name_for(POD, TARGET, 300) is None
