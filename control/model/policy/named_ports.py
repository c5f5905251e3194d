"""The named ports that the pods of a selection declare, kept up to date without looking at them all."""

from collections import Counter
from collections.abc import Set

from control.model.objects import NamedPort
from control.model.policy.peer_index import PeerChanges, PeerIndex
from control.model.policy.selectors import Selection, SelectionIndex, matches


class NamedPorts:
    """`follow` must have had the census' news before `of` is asked."""

    def __init__(self, census: PeerIndex) -> None:
        self._census = census
        self._counts: dict[Selection, Counter[NamedPort]] = {}
        self._index: SelectionIndex[Selection] = SelectionIndex()

    def of(self, selection: Selection) -> Set[NamedPort]:
        if selection not in self._counts:
            self._counts[selection] = self._count(selection)
            self._index.add(selection, selection)
        return self._counts[selection].keys()

    def keep_only(self, selections: Set[Selection]) -> None:
        for selection in self._counts.keys() - selections:
            del self._counts[selection]
            self._index.remove(selection, selection)

    def follow(self, news: PeerChanges) -> set[Selection]:
        """Returns those whose pods have other ports now."""
        before: dict[Selection, set[NamedPort]] = {}
        for pod, step in news.pods_with_ports.items():
            name = pod.name.namespace
            former = news.namespaces.get(name, self._census.labels_of(name))
            for selection in self._index.candidates(name, pod.labels):
                if selection.admits(former) and matches(selection.pods, pod.labels):
                    before.setdefault(selection, set(self._counts[selection]))
                    self._counts[selection].update(dict.fromkeys(pod.ports, step))
        for name, former in news.namespaces.items():
            labels, pods = self._census.labels_of(name), self._census.pods_in(name)
            for selection, counts in self._counts.items() if pods else ():
                if step := selection.admits(labels) - selection.admits(former):
                    before.setdefault(selection, set(counts))
                    for pod in pods:
                        if matches(selection.pods, pod.labels):
                            counts.update(dict.fromkeys(pod.ports, step))
        for selection in before:
            self._counts[selection] = +self._counts[selection]
        return {selection for selection, ports in before.items() if ports != self._counts[selection].keys()}

    def _count(self, selection: Selection) -> Counter[NamedPort]:
        return Counter(port for pod in self._census.select(selection) for port in set(pod.ports))
