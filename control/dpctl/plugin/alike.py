"""Says once what several nodes say alike."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from dataplane.problems import some_of

T = TypeVar("T", bound=Hashable)


def nodes_by_item(items_by_node: Mapping[str, Iterable[T]]) -> dict[T, list[str]]:
    nodes: dict[T, list[str]] = defaultdict(list)
    for node, items in items_by_node.items():
        for item in dict.fromkeys(items):
            nodes[item].append(node)
    return nodes


def nodes_text(nodes: Collection[str], everyone: Collection[str]) -> str:
    """Name some nodes as briefly as possible."""
    others = set(everyone).difference(nodes)
    if len(nodes) > 1 and not others:
        return "all"
    return f"all but {some_of(others)}" if len(others) < len(nodes) - 1 else some_of(nodes)
