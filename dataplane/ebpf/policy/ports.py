"""What the rules that match a peer make of each port."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dataplane.policy_state import Rule, RuleAction, Ruleset

PORT_BITS = 16
_END = 1 << 2 * PORT_BITS


class Block(NamedTuple):
    """A range of protocols and ports, and the rule that decides on it.

    The range is a prefix of the 32 bits that are a protocol's number and a port. If `rule` is None, the range
    is allowed.
    """

    start: int
    length: int
    rule: Rule | None


def port_table(matching: Ruleset) -> list[Block]:
    """Flattens rules that all match one peer into blocks.

    The longest block that holds a port decides on it.
    """
    spans = [[(rule, _spans(rule)) for rule in tier] for tier in matching]
    edges = sorted({0, _END}.union(*(span for tier in spans for _, some in tier for span in some)))
    position = {edge: index for index, edge in enumerate(edges)}
    decided: list[Rule | None] = [None] * (len(edges) - 1)
    for tier in reversed(spans):
        later, decided = decided, decided.copy()
        for rule, some in reversed(tier):
            for start, end in some:
                first, last = position[start], position[end]
                decided[first:last] = (
                    later[first:last] if rule.action is RuleAction.PASS else [rule] * (last - first)
                )
    default = decided[0]  # of protocol 0, which no rule can name
    return [Block(0, 0, default), *_exceptions(edges, decided, default)]


def _spans(rule: Rule) -> list[tuple[int, int]]:
    if rule.ports is None:
        return [(0, _END)]
    return [
        ((protocol << PORT_BITS) + first, (protocol << PORT_BITS) + last + 1)
        for protocol, first, last in rule.ports
    ]


def _exceptions(
    edges: Sequence[int], decided: Iterable[Rule | None], default: Rule | None
) -> Iterator[Block]:
    index = 0
    for rule, run in itertools.groupby(decided):
        start, index = edges[index], index + len(list(run))
        while rule != default and start < edges[index]:
            size = min(start & -start, 1 << (edges[index] - start).bit_length() - 1)
            yield Block(start, 33 - size.bit_length(), rule)
            start += size
