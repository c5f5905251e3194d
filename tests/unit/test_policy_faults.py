"""Who tells of a faulty policy, and what becomes of rules that the kernel refuses."""

from control.agent.policy.fail_closed import DENY_ALL, FailClosed
from control.sources.api.policy_events import REPORTERS, reporters
from dataplane.errors import DataplaneError
from dataplane.policy_state import (
    Group,
    Membership,
    Peers,
    PolicyChanges,
    PolicyState,
    Rule,
    RuleAction,
    Subject,
)


def test_a_few_nodes_report_each_policy_however_many_there_are():
    for count in (0, 1, 3, 5000):
        assert len(reporters("feed", [f"n{number}" for number in range(count)])) == min(count, REPORTERS)


class Kernel:
    """A backend with room for some addresses. Like the real ones, it remembers what it could not write."""

    def __init__(self, room):
        self.room, self.given, self.subjects = room, PolicyState(), {}

    def update_policy(self, changes):
        self.given.apply(changes)
        if sum(map(len, self.given.groups.values())) > self.room:
            raise DataplaneError("no room")
        assert {group for each in self.given.subjects.values() for group in each.groups} == set(
            self.given.groups
        )
        self.subjects = dict(self.given.subjects)


def admitting(**sizes):
    groups = {Group(link): Membership(frozenset(range(size))) for link, size in sizes.items()}
    rules = {link: Rule(RuleAction.ALLOW, link, "", (Peers(Group(link)),)) for link in sizes}
    return PolicyChanges(groups, {link: Subject(((rule,),)) for link, rule in rules.items()})


def failing_closed(kernel, changes):
    wanted = PolicyState()
    for state in (wanted, kernel.given):
        state.apply(changes)
    return FailClosed(kernel, wanted, DataplaneError("no room")), wanted


def test_only_the_pod_with_the_largest_rules_is_closed_and_the_others_follow_changes():
    kernel = Kernel(room=10)
    fail_closed, wanted = failing_closed(kernel, admitting(small=3, large=20))
    wanted.apply(later := admitting(later=2))
    assert not fail_closed.follow(later)
    assert kernel.subjects == wanted.subjects | {"large": Subject(((DENY_ALL,),))}
    wanted.apply(gone := PolicyChanges({Group("large"): None}, {"large": None}))
    assert fail_closed.follow(gone) and kernel.given == wanted


def test_a_kernel_that_takes_nothing_gets_the_real_rules_when_it_recovers():
    kernel = Kernel(room=-1)
    fail_closed, wanted = failing_closed(kernel, admitting(small=3, large=20))
    assert fail_closed.denied_links is None and kernel.given == wanted
    kernel.room = 100
    assert fail_closed.follow(PolicyChanges({}, {})) and kernel.subjects == wanted.subjects


def test_rules_under_audit_are_left_out_before_any_pod_is_closed():
    kernel, changes = Kernel(room=10), admitting(small=3, large=20)
    subjects = {**changes.subjects, "large": Subject(audited_ingress=changes.subjects["large"].ingress)}
    fail_closed, wanted = failing_closed(kernel, changes._replace(subjects=subjects))
    assert (fail_closed.denied_links, kernel.subjects) == (set(), wanted.subjects | {"large": Subject()})
