"""Whom the programs serve a cached answer, whatever the agent has yet to delete."""

from dataclasses import replace
from ipaddress import ip_address

import dns.message
import dns.rrset
import pytest
from scapy.layers.inet import UDP

from dataplane.dns.cache import Cache
from dataplane.dns.learner import Learner
from dataplane.dns.names import ResolvedNames
from dataplane.limits import Limits
from tests.harness.bpf.rig import ip

QUERY = dns.message.make_query("known.example.", "A")


def is_answered(rig, a, source, link):
    asked = ip(source, a.remote) / UDP(sport=1053, dport=53) / QUERY.to_wire()
    return rig.run("from_pod", asked, link).packet.dst == source


@pytest.fixture
def teach(rig, a):
    """Has `pod` given an answer by the server `remote`."""

    def teach(is_shared):
        cache = Cache(rig.backend.dns_cache, 3600, is_shared)
        cache.set_servers([ip_address(a.remote)])
        reply = dns.message.make_response(QUERY)
        reply.answer.append(dns.rrset.from_text("known.example.", 3600, "IN", "A", "192.0.2.1"))
        assert not is_answered(rig, a, a.pod, "pod")
        rig.run("from_uplink", ip(a.remote, a.pod) / UDP(sport=53, dport=1053) / reply.to_wire())
        Learner(ResolvedNames(None, Limits()), cache, Limits()).take(rig.backend.dns_tap.take_replies())
        assert is_answered(rig, a, a.pod, "pod")

    yield teach
    Cache(rig.backend.dns_cache, 0).set_servers([])
    questions = rig.datapath.maps["dns_questions"]
    for key, _ in list(questions.raw_items()):
        questions.write_raw(key, None)


def test_an_addresss_next_owner_inherits_no_answer(rig, a, teach):
    teach(is_shared=False)
    heir = replace(rig.ports["pod"], name="heir", ifindex=rig.ifindex["wire"])
    rig.backend.remove_pod(rig.ports["pod"])
    rig.backend.add_pod(heir)
    try:
        assert not is_answered(rig, a, a.pod, "wire")
    finally:
        rig.backend.remove_pod(heir)


def test_answers_that_were_shared_serve_nobody_once_the_scope_is_the_pod(rig, a, teach):
    teach(is_shared=True)
    assert is_answered(rig, a, a.neighbour, "neighbour")
    rig.backend.dns_cache.set_servers([ip_address(a.remote)], is_shared=False)
    assert not is_answered(rig, a, a.neighbour, "neighbour")
