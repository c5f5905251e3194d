"""What the maps hold for the patterns of `domainNames`. It does no I/O."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import lru_cache

from dataplane.domain_names import best_pattern, pattern_id
from dataplane.layout import TYPES, packer
from dataplane.policy_state import RuleAction, Ruleset

_KEY = packer("struct pattern_key", "bits", "table", "name")
_NUMBER = TYPES["u32"]


@lru_cache(maxsize=64)  # pods mostly share their rules with names
def _users_of(
    lists: tuple[tuple[str, ...], ...], patterns: frozenset[str]
) -> Mapping[frozenset[tuple[str, ...]], list[str]]:
    users = defaultdict(list)
    for pattern in patterns:
        if covering := frozenset(each for each in lists if best_pattern(each, pattern)):
            users[covering].append(pattern)
    return users


def rulesets_by_pattern(ruleset: Ruleset, patterns: frozenset[str]) -> dict[Ruleset, list[str]]:
    """The rulesets that judge an address which `ruleset` denies, each with the patterns that it is for.

    In them, a rule that covers the pattern matches every address. They need no other rule that allows,
    since none came before the denial, and no rule after the last with names.
    """
    lists = tuple(rule.domain_names for tier in ruleset for rule in tier if rule.domain_names)
    return (
        {_for_lists(ruleset, covering): served for covering, served in _users_of(lists, patterns).items()}
        if lists
        else {}
    )


def _for_lists(ruleset: Ruleset, lists: Collection[tuple[str, ...]]) -> Ruleset:
    tiers = [
        [
            rule._replace(peers=None) if rule.domain_names else rule
            for rule in tier
            if rule.domain_names in lists or rule.action is not RuleAction.ALLOW
        ]
        for tier in ruleset
    ]
    while not (tiers[-1] and tiers[-1][-1].domain_names):
        (tiers[-1] or tiers).pop()
    return tuple(map(tuple, tiers))


def table_of(patterns: Collection[str]) -> int:
    """The number of the table of these patterns, which is the same for every agent."""
    return pattern_id(" ".join(sorted(patterns)))


def pattern_entries(patterns: Collection[str]) -> dict[bytes, bytes]:
    """The table's entries in the map `patterns`."""
    table, prefixes = table_of(patterns), {}
    for pattern in patterns:
        name = pattern.removeprefix("*.")
        backwards = b"".join(bytes([len(label)]) + label for label in name.encode()[::-1].split(b"."))
        if name != pattern:
            prefixes[backwards] = pattern_id(pattern)
        # A wildcard's prefix would match its own domain too, if that had no entry.
        prefixes[backwards + b"\0"] = pattern_id(best) if (best := best_pattern(patterns, name)) else 0
    return {
        _KEY.pack(8 * (_NUMBER.size + len(prefix)), table, prefix): _NUMBER.encode(number)
        for prefix, number in prefixes.items()
    }
