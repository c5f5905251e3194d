"""Finds the Pods that a Service selects, and the Services that select a Pod, without trying them all."""

from collections import defaultdict
from collections.abc import Iterator

from control.model.policy.selectors import Labels


class SelectorIndex:
    """Indexes the Pods and Services of one namespace by their labels and selectors."""

    def __init__(self) -> None:
        self._pods: dict[tuple[str, str], set[str]] = defaultdict(set)
        # By a selector's keys, then its values: many selectors share a few sets of keys.
        self._services: dict[tuple[str, ...], dict[tuple[str | None, ...], set[str]]] = defaultdict(dict)

    def add_pod(self, name: str, labels: Labels) -> None:
        for label in labels.items():
            self._pods[label].add(name)

    def remove_pod(self, name: str, labels: Labels) -> None:
        for label in labels.items():
            self._pods[label].remove(name)
            if not self._pods[label]:
                del self._pods[label]

    def add_service(self, name: str, selector: Labels) -> None:
        keys = tuple(sorted(selector))
        self._services[keys].setdefault(tuple(map(selector.get, keys)), set()).add(name)

    def remove_service(self, name: str, selector: Labels) -> None:
        keys = tuple(sorted(selector))
        by_values, values = self._services[keys], tuple(map(selector.get, keys))
        by_values[values].remove(name)
        if not by_values[values]:
            del by_values[values]
        if not by_values:
            del self._services[keys]

    def pods_selected_by(self, selector: Labels) -> list[str]:
        fewest, *others = sorted((self._pods.get(label, set()) for label in selector.items()), key=len)
        return sorted(fewest.intersection(*others))

    def services_selecting(self, labels: Labels) -> Iterator[str]:
        for keys, by_values in self._services.items():
            yield from by_values.get(tuple(map(labels.get, keys)), ())
