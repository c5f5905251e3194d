"""The commands for a pod's learned addresses, against a model of nftables' sets."""

import random
import re
import time
from ipaddress import ip_address

import pytest

from dataplane.addresses import encode_address
from dataplane.policy.names.pod_addresses import PodAddresses
from dataplane.policy.spec import learned_sets
from dataplane.policy_state import Rule, RuleAction, Subject

OWN = [ip_address(each) for each in ("10.244.1.2", "10.245.1.2", "fd00::2")]
SERVERS = [ip_address(each) for each in ("192.0.2.1", "192.0.2.2", "2001:db8::1")]
COVERED = {
    ("a.test",): {"a.test"},
    ("*.b.test", "a.test"): {"a.test", "x.b.test"},
    ("x.b.test",): {"x.b.test"},
}


def run(elements, commands):
    for verb, name, listed in re.findall(r"(\w+) element inet \w+ (\w+) \{ (.*) \}", commands):
        for element in listed.split(", "):
            (elements.add if verb == "add" else elements.remove)((name, element.partition(" timeout")[0]))


@pytest.mark.parametrize("seed", range(5))
def test_the_sets_follow_lookups_rules_evictions_and_renumbering(seed):
    chance, pod, elements, existing = random.Random(seed), PodAddresses(), set(), []
    for step in range(200):
        lists = chance.sample(list(COVERED), 2) if chance.random() < 0.3 else existing
        pod.set_subject(
            Subject(egress=(tuple(Rule(RuleAction.ALLOW, "", "", (), None, each) for each in lists),))
        )
        pod.own = tuple(chance.sample(OWN, 2)) if chance.random() < 0.2 else pod.own
        pod.learn(
            encode_address(chance.choice(SERVERS)),
            chance.choice(["a.test", "x.b.test"]),
            int(time.monotonic()) + 1000 + step,
        )
        pod.forget([encode_address(chance.choice(SERVERS))] if chance.random() < 0.3 else [])
        kept = set(existing) & set(lists) if chance.random() < 0.9 else set()
        names = {name for each in kept for version in (4, 6) for name in learned_sets(each, version)}
        elements, existing = {each for each in elements if each[0] in names}, lists
        run(elements, pod.take_commands(kept))
        assert elements == {
            (name, f"{own} . {server}")
            for each in lists
            for server in SERVERS
            for own in pod.own
            if own.version == server.version
            and COVERED[each] & pod.expiries.get(encode_address(server), {}).keys()
            for name in learned_sets(each, own.version)
        }
