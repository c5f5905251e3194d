"""Changes of policy, and what they add up to."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from dataplane.policy.rules import Group, Prefix, Subject


class Membership(NamedTuple):
    """Only members leave, and only others join."""

    joined: Set[Prefix] = frozenset()
    left: Set[Prefix] = frozenset()


class PolicyChanges(NamedTuple):
    """None removes. A group comes with the first rule that names it, even if empty, and goes with the last.

    Subjects go by the name of their link. Under `audit`, what they deny is recorded and let through.
    """

    groups: Mapping[Group, Membership | None]
    subjects: Mapping[str, Subject | None]
    audit: bool = False


@dataclass
class PolicyState:
    groups: dict[Group, set[Prefix]] = field(default_factory=dict)
    subjects: dict[str, Subject] = field(default_factory=dict)
    audit: bool = False

    def apply(self, changes: PolicyChanges) -> None:
        self.audit = changes.audit
        for group, membership in changes.groups.items():
            if membership is None:
                self.groups.pop(group, None)
            else:
                members = self.groups.setdefault(group, set())
                members -= membership.left
                members |= membership.joined
        for link, subject in changes.subjects.items():
            if subject is None:
                self.subjects.pop(link, None)
            else:
                self.subjects[link] = subject

    def as_changes(self) -> PolicyChanges:
        """For whoever knows nothing yet."""
        groups = {group: Membership(frozenset(members)) for group, members in self.groups.items()}
        return PolicyChanges(groups, dict(self.subjects), self.audit)
