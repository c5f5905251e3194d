"""Keeping the node's policy table equal to the desired state."""

import logging
from collections.abc import Callable, Mapping

from dataplane.addresses import Network
from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.sets import quoted_link
from dataplane.kernel.netfilter.table_monitor import TableMonitor
from dataplane.kernel.nlmsg import text
from dataplane.limits import Limits
from dataplane.policy.primary.generations import Generations
from dataplane.policy.primary.node_rules import LINKS, NodeRules, of_generation
from dataplane.policy.spec import DELETION, TABLE, TABLE_NAME, TableSpec, replacement, transition
from dataplane.policy_state import Group, Membership, PolicyChanges, PolicyState, RuleAction, Subject
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_LARGE_SCRIPT = 20_000  # characters


def read_links() -> set[str]:
    return {text(element.key) for element in readback.elements_of(LINKS, TABLE_NAME)}


class PolicyTable:
    """A change is one transaction. If that fails, or someone else writes, the table is replaced whole.

    `note_counters` is called on both sides of a replacement, which zeroes them.
    """

    def __init__(
        self, watch: TableMonitor, problems: Problems, limits: Limits, note_counters: Callable[[], object]
    ) -> None:
        self._watch, self._note_counters = watch, note_counters
        self._state: PolicyState | None = None
        self._rules, self._generations = NodeRules(limits), Generations(problems)
        self._subjects: dict[str, Subject] = {}  # those with rules
        self._wanted = TableSpec()
        self._harmless: tuple[set[Group], set[Group]] = set(), set()
        self._written: TableSpec | None = None
        self._label: int | None = None
        self._is_absent = False
        self._pod_cidrs: tuple[Network, ...] = ()

    def set_pod_cidrs(self, cidrs: tuple[Network, ...]) -> None:
        """They reach the kernel with the next update, so before any pod that has an address of them."""
        if cidrs != self._pod_cidrs:
            self._pod_cidrs, self._written = cidrs, None

    def update(self, changes: PolicyChanges) -> None:
        for link in changes.subjects:
            quoted_link(link)
        state = self._state = self._state or PolicyState()
        former = self._subjects, state.audit
        state.apply(changes)
        self._subjects = {link: each for link, each in state.subjects.items() if each.ingress or each.egress}
        if has_new_rules := _rules_of(*former) != _rules_of(self._subjects, state.audit):
            self._wanted = self._rules.of_subjects(self._subjects, state.audit)
            self._harmless = _harmless_groups(self._subjects)
        if state.audit != former[1]:
            self._written = None
        self._commit(state, changes.groups, has_new_rules or self._may_revoke(changes.groups))

    def maintain(self) -> None:
        """What an earlier agent left stays until the first update."""
        if self._state:
            self._commit(self._state, {}, renew=self._label is None and self._generations.has_free())

    def _may_revoke(self, moves: Mapping[Group, Membership | None]) -> bool:
        may_grow, may_shrink = self._harmless
        return any(
            (move.joined and group not in may_grow) or (move.left and group not in may_shrink)
            for group, move in moves.items()
            if move and group in self._wanted.groups
        )

    def _commit(self, state: PolicyState, moves: Mapping[Group, Membership | None], renew: bool) -> None:
        """`renew` has every open connection judged again."""
        written, self._written = self._written, None  # until it is known to have worked
        if not self._subjects:
            self._delete()
            return
        self._is_absent = False
        if written and self._watch.is_intact(TABLE_NAME):
            self._change(written, state, moves, renew)
        if not (self._written and self._watch.is_intact(TABLE_NAME)):
            self._replace(state)
        self._generations.reclaim(self._label)

    def _change(
        self, written: TableSpec, state: PolicyState, moves: Mapping[Group, Membership | None], renew: bool
    ) -> None:
        content = self._next_generation() if renew else written
        try:
            if (renew or moves) and (script := transition(written, content, state.groups, moves)):
                watching = self._watch.changing_much if len(script) > _LARGE_SCRIPT else self._watch.changing
                with watching(TABLE_NAME):
                    run_nft(script)
        except DataplaneError as error:
            log.warning("cannot change the table %s, so it will be replaced: %s", TABLE, error)
        else:
            self._written = content

    def _replace(self, state: PolicyState) -> None:
        self._written, content = None, self._next_generation()
        self._note_counters()
        with self._watch.replacing(TABLE_NAME):
            run_nft(replacement(content, state.groups))
        self._written = content
        self._note_counters()

    def _delete(self) -> None:
        self._watch.forget(TABLE_NAME)
        if not self._is_absent and readback.table_exists(TABLE_NAME):
            self._note_counters()
            with self._watch.changing(TABLE_NAME):
                run_nft(DELETION)
            self._note_counters()
        self._is_absent = True

    def _next_generation(self) -> TableSpec:
        self._label = self._generations.take()
        content = of_generation(self._label, self._pod_cidrs)
        content.include(self._wanted)
        return content


def _rules_of(subjects: Mapping[str, Subject], audit: bool) -> object:
    return {link: (subject.ingress, subject.egress) for link, subject in subjects.items()}, audit


def _harmless_groups(subjects: Mapping[str, Subject]) -> tuple[set[Group], set[Group]]:
    """Those that can gain members, and those that can lose some, without an allowed connection's noticing."""
    allowing, denying, passing = set[Group](), set[Group](), set[Group]()
    roles = {RuleAction.ALLOW: (allowing, denying), RuleAction.DENY: (denying, allowing)}
    # By identity, since a tier that all pods share may be long.
    tiers = {id(tier): tier for subject in subjects.values() for tier in (*subject.ingress, *subject.egress)}
    for rule in (rule for tier in tiers.values() for rule in tier):
        as_peers, as_exceptions = roles.get(rule.action, (passing, passing))
        for group, but in rule.peers or ():
            as_peers.add(group)
            as_exceptions.update([but] if but else [])
    return allowing - denying - passing, denying - allowing - passing
