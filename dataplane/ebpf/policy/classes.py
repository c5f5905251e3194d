"""Classes of addresses that are in the same groups, so that every rule treats them alike."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dataplane.policy_state import Group, Membership, Prefix


@dataclass(eq=False, slots=True)
class AddressClass:
    """The addresses that are in exactly the same groups.

    `groups` has a bit for each group, and `size` counts the prefixes that lead here.
    """

    number: int
    groups: int
    size: int = 0


class Moves(NamedTuple):
    """What a change did: new classes, prefixes with a new class, and classes that are left empty.

    A prefix that moves to None needs no entry of its own any more.
    """

    added: list[AddressClass]
    prefixes: dict[Prefix, AddressClass | None]
    emptied: list[AddressClass]


class Classes:
    """Keeps the classes up to date as groups change.

    An address is of the class of the longest prefix that holds it, or else of class 0.
    """

    def __init__(self) -> None:
        self.bits: dict[Group, int] = {}
        self._host_bits = 0  # of the groups that hold single addresses
        self._networks = _Networks()
        self._by_groups = {0: AddressClass(0, 0, size=1)}
        self._by_prefix: dict[Prefix, AddressClass] = {}
        self._numbers = itertools.count(1)

    def all(self) -> Collection[AddressClass]:
        return self._by_groups.values()

    @property
    def prefix_count(self) -> int:
        return len(self._by_prefix)

    def change(self, memberships: Mapping[Group, Membership]) -> Moves:
        flipped: defaultdict[Prefix, int] = defaultdict(int)
        changed_networks = _Networks()
        for group, membership in memberships.items():
            prefixes = (
                itertools.chain(*membership) if group in self.bits else self._add(group, membership.joined)
            )
            bit = self.bits[group]
            for prefix in prefixes:
                if group.of_networks:
                    self._networks.flip(prefix, bit)
                    changed_networks.flip(prefix, bit)
                else:
                    flipped[prefix] ^= bit
        by_prefix, covering = self._by_prefix, self._networks.covering
        groups = {
            prefix: (old.groups if (old := by_prefix.get(prefix)) else covering(prefix)) ^ bits
            for prefix, bits in flipped.items()
        }
        if changed_networks.listed:
            for prefix in (*changed_networks.listed, *filter(changed_networks.covering, by_prefix)):
                known = groups.get(prefix, old.groups if (old := by_prefix.get(prefix)) else 0)
                groups[prefix] = known & self._host_bits | covering(prefix)
        return self._move(groups)

    def remove(self, groups: Iterable[Group]) -> Moves:
        gone = sum(self.bits.pop(group, 0) for group in groups)
        if not gone:
            return Moves([], {}, [])
        self._host_bits &= ~gone
        for prefix, bits in list(self._networks.listed.items()):
            self._networks.flip(prefix, bits & gone)
        shrunk = {}
        for each in [each for each in self.all() if each.groups & gone]:
            groups_left = each.groups & ~gone
            if groups_left & self._host_bits and groups_left not in self._by_groups:
                self._redefine(each, groups_left)
            else:
                shrunk[each] = groups_left
        prefixes = self._by_prefix.items() if shrunk else ()
        return self._move({prefix: shrunk[each] for prefix, each in prefixes if each in shrunk})

    def _add(self, group: Group, members: Collection[Prefix]) -> Iterable[Prefix]:
        """Gives a new group its bit, and returns the members that must change class.

        No rule reads the group yet, so a class whose prefixes are all members joins it as it is.
        """
        taken = sum(self.bits.values())
        bit = self.bits[group] = ~taken & (taken + 1)
        if group.of_networks:
            return members
        self._host_bits |= bit
        classes = list(map(self._by_prefix.get, members))
        whole = {each for each, count in Counter(classes).items() if each and each.size == count}
        for each in whole:
            self._redefine(each, each.groups | bit)
        return [prefix for prefix, each in zip(members, classes, strict=True) if each not in whole]

    def _redefine(self, each: AddressClass, groups: int) -> None:
        self._by_groups[groups] = self._by_groups.pop(each.groups)
        each.groups = groups

    def _move(self, groups_by_prefix: Mapping[Prefix, int]) -> Moves:
        moves, left = Moves([], {}, []), set()
        by_prefix, by_groups, networks = self._by_prefix, self._by_groups, self._networks.listed
        for prefix, groups in groups_by_prefix.items():
            old, new = by_prefix.get(prefix), None
            if groups & self._host_bits or prefix in networks:
                if (new := by_groups.get(groups)) is None:
                    new = by_groups[groups] = AddressClass(next(self._numbers), groups)
                    moves.added.append(new)
                by_prefix[prefix] = new
                new.size += 1
            elif old:
                del by_prefix[prefix]
            if old:
                old.size -= 1
                left.add(old)
            if new is not old:
                moves.prefixes[prefix] = new
        moves.emptied.extend(by_groups.pop(each.groups) for each in left if not each.size)
        return moves


class ClassIndex:
    """Partitions some classes by a few groups, in a time that hardly depends on the number of classes."""

    def __init__(self, classes: Iterable[AddressClass]) -> None:
        self._classes = list(classes)
        self._members: defaultdict[int, int] = defaultdict(int)  # by a group's bit, a bit for each class
        for position, each in enumerate(self._classes):
            for group in _bits_of(each.groups):
                self._members[group] |= 1 << position

    def by_groups(self, relevant: int) -> dict[int, int]:
        """For each combination of the `relevant` groups that occurs, a bit for each class that has it."""
        parts = {0: (1 << len(self._classes)) - 1}
        for group in _bits_of(relevant):
            members = self._members.get(group, 0)
            for groups, part in list(parts.items()) if members else ():
                if inside := part & members:
                    parts[groups], parts[groups | group] = part ^ inside, inside
        return {groups: part for groups, part in parts.items() if part}

    def numbers_in(self, part: int) -> list[int]:
        return [self._classes[bit.bit_length() - 1].number for bit in _bits_of(part)]


def _bits_of(number: int) -> Iterator[int]:
    while number:
        yield (lowest := number & -number)
        number ^= lowest


class _Networks:
    """The members of the groups of networks, each with the bits of the groups that list it."""

    def __init__(self) -> None:
        self.listed: dict[Prefix, int] = {}
        # By the prefix's size in bytes, then by its length, then by the bits that count.
        self._index: dict[int, dict[int, dict[int, int]]] = {5: {}, 17: {}}

    def flip(self, prefix: Prefix, bits: int) -> None:
        by_length, length = self._index[len(prefix)], prefix[-1]
        networks = by_length.setdefault(length, {})
        number = int.from_bytes(prefix, "big") >> 8 * len(prefix) - length
        networks[number] = self.listed[prefix] = self.listed.get(prefix, 0) ^ bits
        if not networks[number]:
            del networks[number], self.listed[prefix]
        if not networks:
            del by_length[length]

    def covering(self, prefix: Prefix) -> int:
        """The bits of the groups that hold all of this prefix."""
        bits, number, width = 0, int.from_bytes(prefix, "big"), 8 * len(prefix)
        for length, networks in self._index[len(prefix)].items():
            if length <= prefix[-1]:
                bits |= networks.get(number >> width - length, 0)
        return bits
