"""Failing closed when the kernel refuses a policy, most often because some pods' rules are too large."""

import time
from collections.abc import Iterator, Mapping, Set

from dataplane.backend import Backend
from dataplane.errors import DataplaneError
from dataplane.policy_state import Group, Membership, PolicyChanges, PolicyState, Rule, RuleAction, Subject

DENY_ALL = Rule(RuleAction.DENY, "rules that the kernel refused", "failing closed")

_RETRY_SECONDS = 10.0
_STEPS = 4  # attempts at closing the largest few, before every pod that has rules is closed


class FailClosed:
    """The state from the kernel's refusal of a policy until it accepts all of it.

    Meanwhile the pods with the largest rules are denied all traffic, so that every other pod's rules
    stay up to date. Rules under audit are left out first, since they must close no pod.
    `denied_links` is None while the kernel accepts nothing at all. `wanted` is the compiler's
    own state, and changes with it.
    """

    def __init__(self, backend: Backend, wanted: PolicyState, error: DataplaneError) -> None:
        self.error = error
        self.denied_links: Set[str] | None = None
        self._backend, self._wanted = backend, wanted
        self._given = PolicyState()
        self._given.apply(wanted.as_changes())
        self._close_some(set())

    def follow(self, changes: PolicyChanges) -> bool:
        """Pass on changes that `wanted` has had already. Returns True once the kernel holds all of it."""
        denied_links = self.denied_links
        if time.monotonic() > self._next_retry or not (denied_links or set()).isdisjoint(changes.subjects):
            if self._give_all():
                return True
            self._close_some(set())
        elif denied_links is None:
            return self._give_all()
        elif not self._give(denied_links):
            self._close_some(set(denied_links))
        return False

    def _close_some(self, denied_links: set[str]) -> None:
        self._next_retry = time.monotonic() + _RETRY_SECONDS
        if any(each.has_audits for each in self._wanted.subjects.values()) and self._give(denied_links):
            self.denied_links = denied_links
            return
        for links in self._largest_first(denied_links):
            denied_links |= links
            if self._give(denied_links):
                self.denied_links = denied_links
                return
        # So size is not the cause, and the backend's own retries should aim at the real rules.
        self.denied_links = None
        self._give_all()

    def _largest_first(self, denied_links: Set[str]) -> Iterator[set[str]]:
        sizes = {
            link: len(subject.rules) + sum(len(self._wanted.groups[group]) for group in subject.groups)
            for link, subject in self._enforced().items()
            if subject.rules and link not in denied_links
        }
        steps = sorted(set(sizes.values()), reverse=True)
        for smallest in steps if len(steps) <= _STEPS else (*steps[:_STEPS], 0):
            yield {link for link, size in sizes.items() if size >= smallest}

    def _enforced(self) -> dict[str, Subject]:
        return {link: each.without_audits() for link, each in self._wanted.subjects.items()}

    def _give_all(self) -> bool:
        return self._send(self._wanted.subjects, is_whole=True)

    def _give(self, denied_links: Set[str]) -> bool:
        """Send the enforced rules with these pods closed, and return whether the kernel took them."""
        subjects = {
            link: _closed(each) if link in denied_links else each for link, each in self._enforced().items()
        }
        return self._send(subjects, is_whole=False)

    def _send(self, subjects: Mapping[str, Subject], *, is_whole: bool) -> bool:
        changes = self._changes_towards(subjects)
        self._given.apply(changes)  # a backend keeps what it could not write
        try:
            self._backend.update_policy(changes)
        except DataplaneError as error:
            self.error = error if is_whole else self.error
            return False
        return True

    def _changes_towards(self, subjects: Mapping[str, Subject]) -> PolicyChanges:
        wanted, given = self._wanted, self._given
        needed = {group for subject in subjects.values() for group in subject.groups}
        groups: dict[Group, Membership | None] = dict.fromkeys(given.groups.keys() - needed)
        for group in needed:
            if (members := wanted.groups[group]) != (held := given.groups.get(group)):
                groups[group] = Membership(members - (held or set()), (held or set()) - members)
        links = subjects.keys() | given.subjects.keys()
        differing = {
            link: subjects.get(link) for link in links if subjects.get(link) != given.subjects.get(link)
        }
        return PolicyChanges(groups, differing, wanted.audit)


def _closed(subject: Subject) -> Subject:
    """The subject with everything denied, in the directions in which it has rules."""
    ingress, egress = (((DENY_ALL,),) if rules else () for rules in (subject.ingress, subject.egress))
    return Subject(ingress, egress, subject.may_use_dns_cache and not egress)
