"""One edition of the policy maps, which follows changes in an order that no packet can slip through."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from dataplane.ebpf.maps import Map, MapFullError
from dataplane.ebpf.policy.classes import Classes, Moves, Sorter
from dataplane.ebpf.policy.ports import port_table
from dataplane.layout import MAPS
from dataplane.policy_state import Group, Membership, Prefix, Rule, RuleAction, Ruleset, Subject

SUBJECTS, CLASSES, TABLES, RULINGS = NAMES = (
    "policy_subjects",
    "policy_classes",
    "policy_tables",
    "policy_rulings",
)

# The keys and values of bpf/lib/layout.h. A change may write tens of thousands, so they are packed here.
_NUMBER = struct.Struct("=I")
_TWO_NUMBERS = struct.Struct("=2I")
_THREE_NUMBERS = struct.Struct("=3I")
_TABLE_KEY = struct.Struct("=4I")
_ANY_CLASS_BITS, _ONE_CLASS_BITS, _BITS_BEFORE_ADDRESS, _BITS_BEFORE_PROTOCOL = 64, 96, 64, 64
_IPV4_MAPPED = bytes(10) + b"\xff\xff"

Entries = dict[bytes, bytes]


def edition_of(key: bytes) -> int:
    """For a key of any of the maps."""
    return int(_NUMBER.unpack_from(key, 4)[0])


class _Rules:
    """One pod's rules in one direction, and the entries that stand for them. With none, all is denied."""

    def __init__(self, ruleset: Ruleset, bits: Mapping[Group, int], edition: int, ids: Iterator[int]) -> None:
        self.ruleset, self.id = ruleset, next(ids)
        self._edition, self._ids = edition, ids
        self._tiers = [[(rule, _peer_bits(rule, bits)) for rule in tier] for tier in ruleset]
        self._relevant = sum({bits[group] for tier in ruleset for rule in tier for group in rule.groups})
        self._by_matches: dict[tuple[bool, ...], bytes] = {}
        self._usual_table = b""
        self.rows: dict[int | None, bytes] = {}  # keys, by class
        self.rulings: list[bytes] = []  # keys

    def learn(self, classes: Sorter, rows: Entries, rulings: Entries) -> None:
        """Add what these classes need. Most are treated alike, and those need no row."""
        parts: defaultdict[bytes, int] = defaultdict(int)
        for groups, part in classes.by_groups(self._relevant).items():
            parts[self._table_for(groups, rulings)] |= part
        if not self._usual_table:
            self._usual_table = max(parts, key=lambda table: parts[table].bit_count())
            key = self.rows[None] = _TABLE_KEY.pack(_ANY_CLASS_BITS, self._edition, self.id, 0)
            rows[key] = self._usual_table
        for table in parts.keys() - {self._usual_table}:
            for number in classes.numbers_in(parts[table]):
                key = self.rows[number] = _TABLE_KEY.pack(_ONE_CLASS_BITS, self._edition, self.id, number)
                rows[key] = table

    def _table_for(self, groups: int, rulings: Entries) -> bytes:
        matches = tuple(
            peers is None or any(groups & group and not groups & but for group, but in peers)
            for tier in self._tiers
            for _, peers in tier
        )
        if matches not in self._by_matches:
            table, each_match = next(self._ids), iter(matches)
            self._by_matches[matches] = _NUMBER.pack(table)
            matching = tuple(tuple(rule for rule in tier if next(each_match)) for tier in self.ruleset)
            for start, length, rule in port_table(matching):
                key = _THREE_NUMBERS.pack(_BITS_BEFORE_PROTOCOL + length, self._edition, table)
                self.rulings.append(key := key + start.to_bytes(4, "big"))
                rulings[key] = _TWO_NUMBERS.pack(
                    *((rule.id, rule.action is RuleAction.DENY) if rule else (0, 0))
                )
        return self._by_matches[matches]


def _fits(rules: _Rules | None) -> bool:
    return rules is None or bool(rules.rows)


def _peer_bits(rule: Rule, bits: Mapping[Group, int]) -> list[tuple[int, int]] | None:
    if rule.peers is None:
        return None
    return [(bits[peers.group], bits[peers.but] if peers.but else 0) for peers in rule.peers]


class PolicyVersion:
    """Nothing is pointed at before it is whole, and no number is used twice. After a failure it is useless.

    A packet may still be reading what has just lost its last pointer, so that waits for `tidy`.
    Rules that would take a map past its limit are left without entries, which cuts off their pod alone.
    """

    def __init__(self, maps: Mapping[str, Map], number: int) -> None:
        self._maps, self.number = maps, number
        self._classes = Classes()
        self._ids = itertools.count(1)
        self._rules: dict[int, list[_Rules | None]] = {}  # by ifindex and direction
        self._unused: dict[str, list[bytes]] = {TABLES: [], RULINGS: []}
        self._long_unused: dict[str, list[bytes]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._rules

    @property
    def cut_off(self) -> set[int]:
        """The ifindexes whose rules have not fitted."""
        return {ifindex for ifindex, both in self._rules.items() if not all(map(_fits, both))}

    def change_groups(self, memberships: Mapping[Group, Membership]) -> None:
        self._follow(self._classes.change(memberships))

    def remove_groups(self, groups: Iterable[Group]) -> None:
        """Only once no subject names them."""
        self._follow(self._classes.remove(groups))

    def change_subjects(self, subjects: Mapping[int, Subject | None]) -> None:
        """By ifindex."""
        rows: Entries = {}
        rulings: Entries = {}
        pointers: Entries = {}
        unwanted = []
        classes = Sorter(self._classes.all() if any(subjects.values()) else ())
        self._shed_unused()
        for ifindex, subject in subjects.items():  # first, so that all the room that they free is known
            if self._drop_outdated(ifindex, subject) and not subject:
                unwanted.append(_TWO_NUMBERS.pack(ifindex, self.number))
        for ifindex, subject in subjects.items():
            if subject:
                both = self._rules.setdefault(ifindex, [None, None])
                for direction, ruleset in enumerate((subject.egress, subject.ingress)):
                    both[direction] = both[direction] or self._compile(ruleset, classes, rows, rulings)
                value = {
                    "rulesets": [rules.id if rules else 0 for rules in both],
                    "skips_dns_cache": not (subject.may_use_dns_cache and all(map(_fits, both))),
                }
                pointers[_TWO_NUMBERS.pack(ifindex, self.number)] = MAPS[SUBJECTS].value.encode(value)
        self._maps[RULINGS].write_all(rulings)
        self._maps[TABLES].write_all(rows)
        self._maps[SUBJECTS].delete_all(unwanted)
        self._maps[SUBJECTS].write_all(pointers)

    def tidy(self) -> None:
        """Delete what was unused at the last call already."""
        for name, keys in self._long_unused.items():
            self._maps[name].delete_all(keys)
        self._long_unused, self._unused = self._unused, {TABLES: [], RULINGS: []}

    def _drop_outdated(self, ifindex: int, subject: Subject | None) -> bool:
        """Keep only those of its rules that `subject` has too. Says whether it had any."""
        former = self._rules.pop(ifindex, [])
        wanted = (subject.egress, subject.ingress) if subject else ((), ())
        for direction, rules in enumerate(former):
            if rules and not (rules.ruleset == wanted[direction] and _fits(rules)):
                self._retire(rules)
                former[direction] = None
        if former and subject:
            self._rules[ifindex] = former
        return bool(former)

    def _retire(self, rules: _Rules) -> None:
        self._unused[TABLES] += rules.rows.values()
        self._unused[RULINGS] += rules.rulings

    def _shed_unused(self) -> None:
        """Early, if they would use up the maps' spare room."""
        for name in (TABLES, RULINGS):
            if len(self._unused[name]) + len(self._long_unused.get(name, ())) > self._maps[name].limit:
                self.tidy()
                self.tidy()

    def _in_use(self) -> list[_Rules]:
        return [rules for both in self._rules.values() for rules in both if rules and _fits(rules)]

    def _overfull(self, in_use: list[_Rules]) -> Map | None:
        counts = {
            CLASSES: self._classes.prefix_count,
            TABLES: sum(len(rules.rows) for rules in in_use),
            RULINGS: sum(len(rules.rulings) for rules in in_use),
        }
        return next((self._maps[name] for name, n in counts.items() if n > self._maps[name].limit), None)

    def _compile(self, ruleset: Ruleset, classes: Sorter, rows: Entries, rulings: Entries) -> _Rules | None:
        if not ruleset:
            return None
        rules = _Rules(ruleset, self._classes.bits, self.number, self._ids)
        own_rows: Entries = {}
        own_rulings: Entries = {}
        rules.learn(classes, own_rows, own_rulings)
        if self._overfull([*self._in_use(), rules]):
            return _Rules(ruleset, self._classes.bits, self.number, self._ids)
        rows |= own_rows
        rulings |= own_rulings
        return rules

    def _follow(self, moves: Moves) -> None:
        if not any(moves):
            return
        rows: Entries = {}
        rulings: Entries = {}
        in_use, born = self._in_use(), Sorter(moves.born)
        for rules in in_use if moves.born else ():
            rules.learn(born, rows, rulings)
        if full := self._overfull(in_use):
            raise MapFullError(full)
        self._shed_unused()
        self._maps[RULINGS].write_all(rulings)
        self._maps[TABLES].write_all(rows)
        moved, key = moves.prefixes.items(), self._class_key
        self._maps[CLASSES].write_all({key(prefix): _NUMBER.pack(to.number) for prefix, to in moved if to})
        self._maps[CLASSES].delete_all([key(prefix) for prefix, to in moved if not to])
        emptied = {each.number for each in moves.emptied}
        for rules in in_use if emptied else ():
            self._unused[TABLES] += map(rules.rows.pop, emptied.intersection(rules.rows))

    def _class_key(self, prefix: Prefix) -> bytes:
        if len(prefix) == 17:
            return _THREE_NUMBERS.pack(_BITS_BEFORE_ADDRESS + prefix[-1], self.number, True) + prefix[:-1]
        length = _BITS_BEFORE_ADDRESS + 8 * len(_IPV4_MAPPED) + prefix[-1]
        return _THREE_NUMBERS.pack(length, self.number, False) + _IPV4_MAPPED + prefix[:-1]
