"""Works out which changes of rules and of group members an enforcer has to be given."""

from collections import Counter
from collections.abc import Iterator, Mapping

from control.model.policy.groups import FixedGroup, GroupDefinition, KnownAddressGroup, PodGroup
from control.model.policy.peer_index import PeerChanges, PeerIndex
from control.model.policy.selectors import Labels, PodSelection, SelectionIndex
from dataplane.policy_state import Group, Membership, PolicyChanges, PolicyState, Prefix, Subject

_FEW = 64  # up to this many addresses are always tested one by one


class Output:
    """The policy state of one enforcer, with the changes that it has not taken yet.

    After `take_changes`, `state` is the sum of all changes so far. A group exists while some subject uses it.
    """

    def __init__(self, peer_index: PeerIndex, audit: bool) -> None:
        self.state = PolicyState(audit=audit)
        self._peer_index = peer_index
        self._needs: dict[str, Mapping[Group, GroupDefinition]] = {}
        self._users: Counter[Group] = Counter()
        self._definitions: dict[Group, GroupDefinition] = {}
        self._of_pods: SelectionIndex[Group] = SelectionIndex()
        self._of_others: set[Group] = set()
        self._changed_subjects: dict[str, Subject | None] = {}
        self._added_or_removed: dict[Group, GroupDefinition] = {}

    def set_subject(self, key: str, subject: Subject, needs: Mapping[Group, GroupDefinition]) -> None:
        if subject == self.state.subjects.get(key, Subject()):
            return
        had = self._needs.pop(key, {})
        for group in needs.keys() ^ had.keys():
            self._users[group] += 1 if group in needs else -1
            self._added_or_removed[group] = needs.get(group) or had[group]
        if subject == Subject():
            del self.state.subjects[key]
        else:
            self.state.subjects[key], self._needs[key] = subject, needs
        self._changed_subjects[key] = self.state.subjects.get(key)

    def take_changes(self, changes: PeerChanges) -> PolicyChanges:
        groups: dict[Group, Membership | None] = {}
        for group in self._added_or_removed:
            if not self._users[group]:
                del self._users[group]
                if group in self.state.groups:
                    self._close(group)
                    groups[group] = None
        groups.update(self._follow(changes))
        for group, definition in self._added_or_removed.items():
            if group in self._users and group not in self.state.groups:
                groups[group] = Membership(frozenset(self._open(group, definition)))
        subjects, self._changed_subjects, self._added_or_removed = self._changed_subjects, {}, {}
        return PolicyChanges(groups, subjects, self.state.audit)

    def _open(self, group: Group, definition: GroupDefinition) -> set[Prefix]:
        self._definitions[group] = definition
        if isinstance(definition, PodGroup):
            self._of_pods.add(definition.selection, group)
        elif not isinstance(definition, FixedGroup):
            self._of_others.add(group)
        members = self.state.groups[group] = definition.members(self._peer_index)
        return members

    def _close(self, group: Group) -> None:
        del self.state.groups[group]
        if isinstance(definition := self._definitions.pop(group), PodGroup):
            self._of_pods.remove(definition.selection, group)
        self._of_others.discard(group)

    def _follow(self, changes: PeerChanges) -> Iterator[tuple[Group, Membership]]:
        """Update the members of the existing groups, and yield who joined and left each."""
        if not self.state.groups:
            return
        candidates = self._candidates(changes)
        for name, before in changes.namespaces.items():
            if addresses := self._peer_index.addresses_in(name):
                for group in self._groups_affected(before, self._peer_index.labels_of(name)):
                    candidates.setdefault(group, set()).update(addresses)
        for group, prefixes in candidates.items():
            definition, members = self._definitions[group], self.state.groups[group]
            if len(prefixes) > max(len(members), _FEW):  # one pass over the selection is cheaper
                present = definition.members(self._peer_index) & prefixes
            else:
                present = {prefix for prefix in prefixes if definition.has(prefix, self._peer_index)}
            joined, left = present - members, (prefixes - present) & members
            if joined or left:
                members |= joined
                members -= left
                yield group, Membership(joined, left)

    def _candidates(self, changes: PeerChanges) -> dict[Group, set[Prefix]]:
        """Find the addresses that may have joined or left each group."""
        candidates = {group: set(changes.addresses) for group in self._of_others}
        for prefix, former_holders in changes.addresses.items():
            for pod in (*former_holders, *self._peer_index.holders_of(prefix)):
                for group in self._of_pods.candidates(pod.name.namespace, pod.labels):
                    candidates.setdefault(group, set()).add(prefix)
        return candidates

    def _groups_affected(self, before: Labels | None, after: Labels | None) -> Iterator[Group]:
        """Yield the groups that a namespace entered or left when its labels changed."""
        for group, definition in self._definitions.items():
            if isinstance(definition, (PodGroup, KnownAddressGroup)):
                selection = definition.selection if isinstance(definition, PodGroup) else PodSelection()
                if selection.admits(before) != selection.admits(after):
                    yield group
