"""Implements label selectors, and an index that finds those that may match a pod without trying them all."""

from collections.abc import Hashable, Iterator, Mapping
from itertools import product
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T", bound=Hashable)

Labels = Mapping[str, str]
NAME_LABEL = "kubernetes.io/metadata.name"


class Requirement(NamedTuple):
    """One term of a selector: the label has one of `values`, or exists if there are none.

    `wanted` is False for the negation.
    """

    key: str
    values: tuple[str, ...]
    wanted: bool = True

    def __str__(self) -> str:
        if not self.values:
            return self.key if self.wanted else f"!{self.key}"
        if len(self.values) == 1:
            return f"{self.key}{'=' if self.wanted else '!='}{self.values[0]}"
        return f"{self.key} {'in' if self.wanted else 'notin'} ({','.join(self.values)})"


Selector = tuple[Requirement, ...]
"""Sorted, so that equal selectors are equal however they were written."""


def matches(selector: Selector, labels: Labels) -> bool:
    for key, values, wanted in selector:
        if (labels.get(key) in values if values else key in labels) != wanted:
            return False
    return True


def text_of(selector: Selector) -> str:
    return f"{{{','.join(map(str, selector))}}}"


def namespace_named(name: str) -> Selector:
    return (Requirement(NAME_LABEL, (name,)),)


class PodSelection(NamedTuple):
    """The pods that match `pods`, in the namespaces that match `namespaces`."""

    namespaces: Selector = ()
    pods: Selector = ()

    def __str__(self) -> str:
        pods = f"pods {text_of(self.pods)}" if self.pods else "all pods"
        if not self.namespaces:
            return pods
        if (names := self.namespace_names) and len(self.namespaces) == 1:
            return f"{pods} in {','.join(names)}"
        return f"{pods} in namespaces {text_of(self.namespaces)}"

    def admits(self, namespace_labels: Labels | None) -> bool:
        """Whether a namespace with these labels matches. One whose labels are unknown never does."""
        return namespace_labels is not None and matches(self.namespaces, namespace_labels)

    @property
    def namespace_names(self) -> tuple[str, ...]:
        """The only namespaces that can match, or nothing if the selector names none."""
        return next((each.values for each in self.namespaces if each.key == NAME_LABEL and each.wanted), ())

    @property
    def anchor(self) -> Requirement | None:
        """A label that every selected pod must have, under which the selection can be indexed."""
        return next((each for each in self.pods if each.values and each.wanted), None)


_IndexKey = tuple[str | None, tuple[str, str] | None]
_MOST_PAIRS = 16


class SelectionIndex(Generic[T]):
    """Finds the items whose selection may match a pod, by its namespace's name and its own labels.

    The result does not depend on the labels of the namespace.
    """

    def __init__(self) -> None:
        self._items: dict[_IndexKey, set[T]] = {}

    def add(self, selection: PodSelection, item: T) -> None:
        for place in _index_keys(selection):
            self._items.setdefault(place, set()).add(item)

    def remove(self, selection: PodSelection, item: T) -> None:
        for place in _index_keys(selection):
            self._items[place].remove(item)
            if not self._items[place]:
                del self._items[place]

    def candidates(self, namespace: str, labels: Labels) -> set[T]:
        found: set[T] = set()
        for label in (None, *labels.items()):
            found.update(self._items.get((namespace, label), ()), self._items.get((None, label), ()))
        return found


def _index_keys(selection: PodSelection) -> Iterator[_IndexKey]:
    """Return the pairs of namespace and label under which a selection is filed. None means any.

    Two long lists would make too many pairs, so then only the shorter one is used.
    """
    names, anchor = selection.namespace_names, selection.anchor
    labels = [(anchor.key, value) for value in anchor.values] if anchor else []
    if len(names) * len(labels) > max(len(names), len(labels), _MOST_PAIRS):
        return product(names, [None]) if len(names) < len(labels) else product([None], labels)
    return product(names or (None,), labels or (None,))
