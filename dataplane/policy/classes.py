"""Classes of addresses that are in the same groups, so that every rule treats them alike."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dataplane.policy.changes import Membership
from dataplane.policy.rules import Group, Prefix


@dataclass(eq=False, slots=True)
class AddressClass:
    """`groups` has a bit for each. `size` counts the prefixes that lead here."""

    number: int
    groups: int
    size: int = 0


class Moves(NamedTuple):
    """A prefix that moves to None needs no entry of its own any more."""

    born: list[AddressClass]
    prefixes: dict[Prefix, AddressClass | None]
    emptied: list[AddressClass]


class Classes:
    """An address is of the class of the longest prefix that holds it, or else of class 0."""

    def __init__(self) -> None:
        self.bits: dict[Group, int] = {}
        self._host_bits = 0  # of the groups that hold single addresses
        self._networks = _Networks()
        self._by_groups = {0: AddressClass(0, 0, size=1)}
        self._by_prefix: dict[Prefix, AddressClass] = {}
        self._numbers = itertools.count(1)

    def all(self) -> Collection[AddressClass]:
        return self._by_groups.values()

    def change(self, memberships: Mapping[Group, Membership]) -> Moves:
        flipped: defaultdict[Prefix, int] = defaultdict(int)
        changed_networks = _Networks()
        for group, membership in memberships.items():
            bit = self.bits.get(group) or self._add_group(group)
            for prefix in itertools.chain(*membership):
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
        shrunk = {each: each.groups & ~gone for each in self.all() if each.groups & gone}
        return self._move(
            {prefix: shrunk[each] for prefix, each in self._by_prefix.items() if each in shrunk}
        )

    def _add_group(self, group: Group) -> int:
        taken = sum(self.bits.values())
        bit = self.bits[group] = ~taken & (taken + 1)
        self._host_bits |= 0 if group.of_networks else bit
        return bit

    def _move(self, groups_by_prefix: Mapping[Prefix, int]) -> Moves:
        moves, left = Moves([], {}, []), set()
        by_prefix, by_groups, networks = self._by_prefix, self._by_groups, self._networks.listed
        for prefix, groups in groups_by_prefix.items():
            old, new = by_prefix.get(prefix), None
            if groups & self._host_bits or prefix in networks:
                if (new := by_groups.get(groups)) is None:
                    new = by_groups[groups] = AddressClass(next(self._numbers), groups)
                    moves.born.append(new)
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
        """The groups that hold all of it."""
        bits, number, width = 0, int.from_bytes(prefix, "big"), 8 * len(prefix)
        for length, networks in self._index[len(prefix)].items():
            if length <= prefix[-1]:
                bits |= networks.get(number >> width - length, 0)
        return bits
