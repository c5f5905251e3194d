"""Tracks the numbers behind port names, for egress rules that name a port of their peers."""

from collections import Counter
from collections.abc import Set

from control.model.objects import NamedPort
from control.model.policy.peer_index import PeerChanges, PeerIndex
from control.model.policy.selectors import PodSelection, SelectionIndex, matches


class NamedPorts:
    """Counts the named ports of the pods in each selection.

    Give `follow` the peer index's changes before calling `of`.
    """

    def __init__(self, peer_index: PeerIndex) -> None:
        self._peer_index = peer_index
        self._counts: dict[PodSelection, Counter[NamedPort]] = {}
        self._index: SelectionIndex[PodSelection] = SelectionIndex()

    def of(self, selection: PodSelection) -> Set[NamedPort]:
        if selection not in self._counts:
            self._counts[selection] = self._count(selection)
            self._index.add(selection, selection)
        return self._counts[selection].keys()

    def keep_only(self, selections: Set[PodSelection]) -> None:
        for selection in self._counts.keys() - selections:
            del self._counts[selection]
            self._index.remove(selection, selection)

    def follow(self, changes: PeerChanges) -> set[PodSelection]:
        """Update the counts, and return the selections whose set of ports has changed."""
        before: dict[PodSelection, set[NamedPort]] = {}
        for pod, step in changes.pods_with_ports.items():
            name = pod.name.namespace
            former = changes.namespaces.get(name, self._peer_index.labels_of(name))
            for selection in self._index.candidates(name, pod.labels):
                if selection.admits(former) and matches(selection.pods, pod.labels):
                    before.setdefault(selection, set(self._counts[selection]))
                    self._counts[selection].update(dict.fromkeys(pod.ports, step))
        for name, former in changes.namespaces.items():
            labels, pods = self._peer_index.labels_of(name), self._peer_index.pods_in(name)
            for selection, counts in self._counts.items() if pods else ():
                if step := selection.admits(labels) - selection.admits(former):
                    before.setdefault(selection, set(counts))
                    for pod in pods:
                        if matches(selection.pods, pod.labels):
                            counts.update(dict.fromkeys(pod.ports, step))
        for selection in before:
            self._counts[selection] = +self._counts[selection]
        return {selection for selection, ports in before.items() if ports != self._counts[selection].keys()}

    def _count(self, selection: PodSelection) -> Counter[NamedPort]:
        return Counter(port for pod in self._peer_index.select(selection) for port in set(pod.ports))
