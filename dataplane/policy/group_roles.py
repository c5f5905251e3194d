"""What a change of a group's members can do to the verdicts of some subjects' rules."""

from collections.abc import Iterable
from itertools import chain

from dataplane.policy_state import Group, Memberships, RuleAction, Subject


class GroupRoles:
    """Knows the groups whose members the rules may allow, and those whose members they may deny."""

    def __init__(self, subjects: Iterable[Subject]) -> None:
        self._allowing, self._denying = set[Group](), set[Group]()
        # By identity, since a tier that all pods share may be long.
        tiers = {id(tier): tier for subject in subjects for tier in chain(*subject.rulesets)}
        for rule in chain(*tiers.values()):
            for group, but in rule.peers or ():
                exceptions = [but] if but else []
                if rule.action is not RuleAction.DENY:  # one that passes may lead to either verdict
                    self._allowing.add(group)
                    self._denying.update(exceptions)
                if rule.action is not RuleAction.ALLOW:
                    self._denying.add(group)
                    self._allowing.update(exceptions)

    def may_revoke(self, memberships: Memberships) -> bool:
        """Says whether these changes could deny a connection that is allowed now."""
        return _joins_or_leaves(memberships, self._denying, self._allowing)

    def may_grant(self, memberships: Memberships) -> bool:
        """Says whether these changes could allow a connection that is denied now."""
        return _joins_or_leaves(memberships, self._allowing, self._denying)


def _joins_or_leaves(memberships: Memberships, joined: set[Group], left: set[Group]) -> bool:
    return any(
        (membership.joined and group in joined) or (membership.left and group in left)
        for group, membership in memberships.items()
        if membership
    )
