"""Writing, adopting, repairing and removing the node's policy table."""

import random
from ipaddress import ip_address

import pytest

from control.lab.traffic import eventually
from control.leftovers import netlink_leftovers
from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import command, rewrite
from dataplane.policy.primary import labels, node_table
from dataplane.policy_state import Group, Peers, PolicyState, Rule, RuleAction, Subject
from dataplane.state import Protocol
from tests.harness.nftables.generators import random_changes
from tests.harness.nftables.rules import (
    CLOSED,
    DENY_ALL,
    FRIENDS,
    changes,
    joining,
    leaving,
    only,
    ports,
    rule,
)
from tests.harness.nftables.values import SERVERS, SERVICE, frontend, key, listing

pytestmark = pytest.mark.long

POLICY = "dataplane_policy"
FIRST = changes({"dpv0": Subject(only(FRIENDS), CLOSED)}, {FRIENDS: joining("10.0.0.1", "fd00::1")})


@pytest.fixture
def no_labels(monkeypatch):
    """So that tables with the same rules are the same."""
    monkeypatch.setattr(labels, "LABELS", frozenset())


def many_addresses(count):
    return joining(*(ip_address("10.128.0.0") + number for number in range(count)))


@pytest.mark.usefixtures("no_labels")
def test_changes_replace_no_table_and_end_as_a_fresh_start(node, start, scripts):
    chance, state = random.Random(1), PolicyState()
    state.apply(changes({"dpv9": Subject(CLOSED)}))
    backend = start()
    backend.update_policy(state.as_changes())
    for _ in range(4):
        for _ in range(8):
            scripts.clear()
            state.apply(step := random_changes(chance, state))
            backend.update_policy(step)
            assert len(scripts) <= 2
            assert "delete table" not in "".join(scripts)
        assert backend.read_policy_links() == {
            link for link, subject in state.subjects.items() if subject.ingress or subject.egress
        }
        changed = listing(node, POLICY)
        (backend := start()).update_policy(state.as_changes())
        assert listing(node, POLICY) == changed


def test_without_subjects_there_is_no_table(node, start, scripts):
    backend = start()
    backend.update_policy(changes({"dpv0": Subject()}))
    assert scripts == []
    backend.update_policy(FIRST)
    assert backend.read_policy_links() == {"dpv0"}
    backend.update_policy(changes({"dpv0": None}, {FRIENDS: None}))
    assert (node.run("nft", "list tables"), backend.read_policy_links()) == ("", set())


def test_what_was_left_stays_until_the_first_update(node, start):
    start().update_policy(FIRST)
    before = listing(node, POLICY)
    successor = start()
    successor.activate()
    successor.maintain()
    assert listing(node, POLICY) == before
    successor.update_policy(changes())
    assert POLICY not in node.run("nft", "list tables")


@pytest.mark.usefixtures("no_labels")
@pytest.mark.parametrize(
    "damage",
    ["flush ruleset", f"flush map inet {POLICY} ingress", f"insert rule inet {POLICY} screen accept"],
)
def test_damage_is_repaired(node, backend, damage):
    backend.update_policy(FIRST)
    intact = listing(node), listing(node, POLICY)
    node.run("nft", damage)
    backend.maintain()
    assert (listing(node), listing(node, POLICY)) == intact


@pytest.mark.usefixtures("no_labels")
def test_large_writes_of_one_table_leave_the_other_alone(start, scripts):
    backend = start({key(SERVICE[4]): frontend(*SERVERS[4].values())})
    backend.update_policy(FIRST)
    backend.activate()
    backend.update_policy(changes(groups={FRIENDS: many_addresses(5000)}))
    backend.maintain()
    assert len(scripts) == 3


@pytest.mark.parametrize(
    ("writer", "victim"), [(rewrite, POLICY), (node_table, POLICY), (node_table, "dataplane")]
)
@pytest.mark.usefixtures("no_labels")
def test_damage_during_a_large_write_is_noticed(node, backend, monkeypatch, writer, victim):
    backend.update_policy(FIRST)

    def write_and_damage(script):
        command.run_nft(script)
        node.run("nft", f"add chain inet {victim} foreign")
        monkeypatch.setattr(writer, "run_nft", command.run_nft)

    monkeypatch.setattr(writer, "run_nft", write_and_damage)
    if writer is rewrite:
        node.run("nft", "flush table inet dataplane")
    else:
        backend.update_policy(changes(groups={FRIENDS: many_addresses(5000)}))
    backend.maintain()
    assert writer.run_nft is command.run_nft
    assert "foreign" not in node.run("nft", "list chains")


@pytest.mark.parametrize(
    ("action", "as_exception", "revoking"),
    [
        (RuleAction.ALLOW, False, {"leaving"}),
        (RuleAction.ALLOW, True, {"joining"}),
        (RuleAction.DENY, False, {"joining"}),
        (RuleAction.DENY, True, {"leaving"}),
        (RuleAction.PASS, False, {"joining", "leaving"}),
    ],
)
def test_connections_are_judged_again_only_if_a_move_may_deny_one(
    backend, scripts, action, as_exception, revoking
):
    other = Group("other")
    first = rule(action, other, but=FRIENDS) if as_exception else rule(action, FRIENDS)
    backend.update_policy(
        changes({"dpv0": Subject(((first, DENY_ALL),))}, {FRIENDS: joining(), other: joining()})
    )
    eventually(lambda: backend.maintain() or "ct label set" in scripts[-1])
    for move in (joining, leaving):
        scripts.clear()
        backend.update_policy(changes(groups={FRIENDS: move("10.0.0.1")}))
        assert ("ct label set" in scripts[0]) == (move.__name__ in revoking)
        assert len(scripts) == (2 if action is RuleAction.PASS else 1)  # only that may grant as it revokes


def test_pods_share_a_tier_whatever_follows_it(backend, scripts):
    shared = (rule(RuleAction.ALLOW, on=ports(12345)), rule(RuleAction.PASS, on=ports(23456)), DENY_ALL)
    subjects = {f"dpv{number}": Subject((shared, *only(on=ports(number)))) for number in range(20)}
    backend.update_policy(changes(subjects))
    assert scripts[0].count(" 12345 ") == 2 * len(Protocol)  # with conntrack and without


def test_no_text_of_a_user_reaches_the_table(backend, scripts):
    text = 'zz" }; flush ruleset # \n\0\\é'
    hostile = Rule(RuleAction.DENY, text, text, (Peers(Group(text)),))
    backend.update_policy(changes({"dpv0": Subject(((hostile,),))}, {Group(text): joining("10.0.0.1")}))
    with pytest.raises(DataplaneError, match="cannot be the name of a pod's link"):
        backend.update_policy(changes({text: Subject(CLOSED)}))
    backend.maintain()
    assert backend.read_policy_links() == {"dpv0"}
    assert "zz" not in "".join(scripts)


@pytest.mark.usefixtures("no_labels")
def test_a_failure_is_raised_and_retried(node, backend, problems, monkeypatch):
    backend.update_policy(FIRST)
    with monkeypatch.context() as broken:
        broken.setattr(command, "find_tool", lambda _: "/bin/false")
        with pytest.raises(DataplaneError, match=f"cannot write the table inet {POLICY}: nft failed"):
            backend.update_policy(changes({"dpv1": Subject(CLOSED)}, {FRIENDS: joining("10.0.0.7")}))
        with pytest.raises(DataplaneError):
            backend.maintain()
        assert (len(problems.lines()), backend.read_policy_links()) == (1, {"dpv0"})
    backend.maintain()
    assert (problems.lines(), backend.read_policy_links()) == ([], {"dpv0", "dpv1"})
    assert "10.0.0.7" in listing(node, POLICY)


def test_the_backend_s_remnants_include_it(node, backend):
    backend.update_policy(FIRST)
    for remnant in netlink_leftovers():
        remnant.remove()
    assert node.run("nft", "list tables") == ""
