"""Splits a change of the node's policy table into transactions that let no denied packet through.

A packet that is in the table during a transaction goes on with the old rules, but finds the maps' new
elements. To it a new chain is empty, and a denial whose element has gone is none. So what the maps are to
lead to comes one transaction early, and what they led to goes one transaction late.
"""

from collections.abc import Mapping

from dataplane.kernel.netfilter.sets import no_elements
from dataplane.policy.primary.node_rules import DENIALS
from dataplane.policy.spec import Members, TableSpec, transition
from dataplane.policy_state import Group, Membership


def transactions(
    old: TableSpec,
    new: TableSpec,
    members: Members,
    memberships: Mapping[Group, Membership | None],
    additions: str,
) -> list[str]:
    """Returns up to three transactions that turn `old` into `new`. One of them puts all of it in force."""
    before = after = None
    if _redirects_a_link(old, new):
        before = _with_targets_of(old, new)
        if not old.elements[DENIALS].keys() <= new.elements[DENIALS].keys():
            after = _with_targets_of(new, old)
    # A new group's set is made with its present members.
    moves = {group: each for group, each in memberships.items() if group in old.groups}
    scripts = (
        before and transition(old, before, members, {}),
        transition(before or old, after or new, members, moves) + additions,
        after and transition(after, new, members, {}),
    )
    return [script for script in scripts if script]


def _redirects_a_link(old: TableSpec, new: TableSpec) -> bool:
    """Says whether an element is to lead elsewhere. A link that gains or loses its rules is open anyway."""
    return any(
        new.elements.get(name, {}).get(key, verdict) != verdict
        for name, elements in old.elements.items()
        for key, verdict in elements.items()
    )


def _with_targets_of(spec: TableSpec, other: TableSpec) -> TableSpec:
    """Returns `spec` with the chains, sets and denials that only `other` has. No link leads to them."""
    both = TableSpec()
    both.include(other)
    both.elements = no_elements()
    both.elements[DENIALS] |= other.elements[DENIALS]
    both.include(spec)
    return both
