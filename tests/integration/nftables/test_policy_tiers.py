"""Pods share a tier's rendering, which goes with the last of them."""

import weakref

import pytest

from dataplane.limits import Limits
from dataplane.policy import chains
from dataplane.policy.primary.node_rules import NodeRules
from dataplane.policy.secondary.pod_rules import AlwaysAllowed, of_interfaces
from dataplane.policy_state import Rule, RuleAction, Subject


@pytest.fixture
def renderings(monkeypatch):
    """The name of each rendered tier's rule, and a weak reference to the result."""
    made, render = [], chains._render_tier

    def noting(tier, *rest):
        rendered = render(tier, *rest)
        made.append((tier[0].name, weakref.ref(rendered)))
        return rendered

    monkeypatch.setattr(chains, "_render_tier", noting)
    return made


def subject(*names):
    return Subject(tuple((Rule(RuleAction.DENY, "policy", name),) for name in names))


def kept(renderings):
    return {name for name, reference in renderings if reference()}


def test_on_the_node(renderings):
    rules = NodeRules(Limits())
    for edit in ("first", "second", "third"):
        rules.of_subjects({"dpv0": subject("common", edit), "dpv1": subject("common", "own")}, False)
    assert kept(renderings) == {"common", "third", "own"}
    assert [name for name, _ in renderings].count("common") == 2  # tracked and untracked
    rules.of_subjects({}, False)
    assert not kept(renderings)


def test_in_pods(renderings):
    exemptions = AlwaysAllowed(set(), set())
    tables = [
        of_interfaces({"net1": subject("common", own)}, exemptions, False, limits=Limits())
        for own in ("a", "b")
    ]
    assert [name for name, _ in renderings].count("common") == 2
    del tables[0]
    assert kept(renderings) == {"common", "b"}
    tables.clear()
    assert not kept(renderings)
