"""The subjects and groups that one enforcer has been given, and what it has yet to hear."""

from collections import Counter
from collections.abc import Iterator, Mapping

from control.model.policy.groups import Definition, Fixed, Owned, Pods
from control.model.policy.peer_index import PeerChanges, PeerIndex
from control.model.policy.selectors import Labels, Selection, SelectionIndex
from dataplane.policy_state import Group, Membership, PolicyChanges, PolicyState, Prefix, Subject

_FEW = 64


class Output:
    """After `take_changes`, `state` is the sum of all that it has given."""

    def __init__(self, census: PeerIndex, audit: bool) -> None:
        self.state = PolicyState(audit=audit)
        self._census = census
        self._needs: dict[str, Mapping[Group, Definition]] = {}
        self._users: Counter[Group] = Counter()
        self._definitions: dict[Group, Definition] = {}
        self._of_pods: SelectionIndex[Group] = SelectionIndex()
        self._of_others: set[Group] = set()
        self._changed_subjects: dict[str, Subject | None] = {}
        self._came_or_went: dict[Group, Definition] = {}

    def set_subject(self, key: str, subject: Subject, needs: Mapping[Group, Definition]) -> None:
        if subject == self.state.subjects.get(key, Subject()):
            return
        had = self._needs.pop(key, {})
        for group in needs.keys() ^ had.keys():
            self._users[group] += 1 if group in needs else -1
            self._came_or_went[group] = needs.get(group) or had[group]
        if subject == Subject():
            del self.state.subjects[key]
        else:
            self.state.subjects[key], self._needs[key] = subject, needs
        self._changed_subjects[key] = self.state.subjects.get(key)

    def take_changes(self, news: PeerChanges) -> PolicyChanges:
        groups: dict[Group, Membership | None] = {}
        for group in self._came_or_went:
            if not self._users[group]:
                del self._users[group]
                if group in self.state.groups:
                    self._close(group)
                    groups[group] = None
        groups.update(self._follow(news))
        for group, definition in self._came_or_went.items():
            if group in self._users and group not in self.state.groups:
                groups[group] = Membership(frozenset(self._open(group, definition)))
        subjects, self._changed_subjects, self._came_or_went = self._changed_subjects, {}, {}
        return PolicyChanges(groups, subjects, self.state.audit)

    def _open(self, group: Group, definition: Definition) -> set[Prefix]:
        self._definitions[group] = definition
        if isinstance(definition, Pods):
            self._of_pods.add(definition.selection, group)
        elif not isinstance(definition, Fixed):
            self._of_others.add(group)
        members = self.state.groups[group] = definition.members(self._census)
        return members

    def _close(self, group: Group) -> None:
        del self.state.groups[group]
        if isinstance(definition := self._definitions.pop(group), Pods):
            self._of_pods.remove(definition.selection, group)
        self._of_others.discard(group)

    def _follow(self, news: PeerChanges) -> Iterator[tuple[Group, Membership]]:
        if not self.state.groups:
            return
        suspects = self._suspects(news)
        for name, before in news.namespaces.items():
            if addresses := self._census.addresses_in(name):
                for group in self._flipped(before, self._census.labels_of(name)):
                    suspects.setdefault(group, set()).update(addresses)
        for group, prefixes in suspects.items():
            definition, members = self._definitions[group], self.state.groups[group]
            if len(prefixes) > max(len(members), _FEW):  # one pass over the selection is cheaper
                present = definition.members(self._census) & prefixes
            else:
                present = {prefix for prefix in prefixes if definition.has(prefix, self._census)}
            joined, left = present - members, (prefixes - present) & members
            if joined or left:
                members |= joined
                members -= left
                yield group, Membership(joined, left)

    def _suspects(self, news: PeerChanges) -> dict[Group, set[Prefix]]:
        """The addresses that may have joined or left each group."""
        suspects = {group: set(news.addresses) for group in self._of_others}
        for prefix, former_holders in news.addresses.items():
            for pod in (*former_holders, *self._census.holders_of(prefix)):
                for group in self._of_pods.candidates(pod.name.namespace, pod.labels):
                    suspects.setdefault(group, set()).add(prefix)
        return suspects

    def _flipped(self, before: Labels | None, after: Labels | None) -> Iterator[Group]:
        """The groups that a namespace entered or left when its labels changed."""
        for group, definition in self._definitions.items():
            if isinstance(definition, (Pods, Owned)):
                selection = definition.selection if isinstance(definition, Pods) else Selection()
                if selection.admits(before) != selection.admits(after):
                    yield group
