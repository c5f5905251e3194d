"""One version of the policy maps, which follows changes in an order that no packet can slip through.

bpf/lib/layout.h describes the four maps.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dataplane.addresses import IPV4_MAPPED_PREFIX
from dataplane.domain_names import pattern_id
from dataplane.ebpf.maps import Map, MapFullError
from dataplane.ebpf.policy.classes import Classes, ClassIndex, Moves
from dataplane.ebpf.policy.patterns import rulesets_by_pattern
from dataplane.ebpf.policy.ports import port_table
from dataplane.layout import CONSTANTS, MAPS, TYPES, find_field, packer
from dataplane.policy_state import Group, Membership, Prefix, Rule, RuleAction, Ruleset, Subject

SUBJECTS, CLASSES, TABLES, VERDICTS = NAMES = (
    "policy_subjects",
    "policy_classes",
    "policy_tables",
    "policy_rulings",
)

# A change may write tens of thousands of entries, so each is packed in one call.
_SUBJECT_KEY = packer("struct subject_key", "ifindex", "version")
_CLASS_KEY = packer("struct class_key", "length", "version", "ipv6", "address")
_TABLE_KEY = packer("struct table_key", "bits", "version", "ruleset", "address_class")
_VERDICT_KEY = packer("struct port_key", "bits", "version", "port_table", "protocol", "port")
_VERDICT = packer("struct policy_verdict", "rule", "denies")
_NUMBER = TYPES["u32"]
_AUDITED, _BY_PATTERN = CONSTANTS["AUDITED_SUBJECT"], CONSTANTS["BY_PATTERN"]


def _bits_before(key: str, name: str) -> int:
    """The length of a trie's prefix that ends before this field. The length itself does not count."""
    return 8 * (find_field(key, name)[0] - _NUMBER.size)


_ANY_CLASS_BITS = _bits_before("struct table_key", "address_class")
_ONE_CLASS_BITS = _ANY_CLASS_BITS + 8 * _NUMBER.size
_BITS_BEFORE_PROTOCOL = _bits_before("struct port_key", "protocol")
_BITS_BEFORE_IPV6 = _bits_before("struct class_key", "address")
_BITS_BEFORE_IPV4 = _BITS_BEFORE_IPV6 + 8 * len(IPV4_MAPPED_PREFIX)
# All four keys have the version in the same place.
(_VERSION_OFFSET,) = {
    find_field(f"struct {kind}_key", "version")[0] for kind in ("subject", "class", "table", "port")
}

Entries = dict[bytes, bytes]


def version_of(key: bytes) -> int:
    """The policy version in a key of any of the four maps."""
    return int(_NUMBER.decode(key[_VERSION_OFFSET : _VERSION_OFFSET + _NUMBER.size]))


class _Wanted(NamedTuple):
    """What an entry of SUBJECTS is to lead to. `rulesets` are by direction."""

    rulesets: tuple[Ruleset, Ruleset]
    patterns: frozenset[str]
    may_use_dns_cache: bool = True
    has_audits: bool = False


def _by_key(subjects: Mapping[int, Subject | None]) -> dict[int, _Wanted | None]:
    """Splits each subject into its enforced rules and, under another key, those under audit."""
    found: dict[int, _Wanted | None] = dict.fromkeys(
        key for each in subjects for key in (each | _AUDITED, each)
    )
    for ifindex, each in subjects.items():
        if each:
            patterns = each.patterns
            found[ifindex] = _Wanted(
                (each.egress, each.ingress), patterns, each.may_use_dns_cache, each.has_audits
            )
            if each.has_audits:
                found[ifindex | _AUDITED] = _Wanted((each.audited_egress, each.audited_ingress), patterns)
    return found


@dataclass(eq=False, slots=True)
class _PortTable:
    """The verdicts for the classes that match the same rules. `classes` are those whose rows lead here."""

    id: bytes
    verdicts: list[bytes] = field(default_factory=list)  # its keys in VERDICTS
    classes: set[int] = field(default_factory=set)


class _Rules:
    """One pod's rules in one direction, and their entries. Rules without entries deny everything."""

    def __init__(self, ruleset: Ruleset, bits: Mapping[Group, int], version: int, ids: Iterator[int]) -> None:
        self.ruleset, self.id = ruleset, next(ids)
        self._version, self._ids = version, ids
        self._tiers = [[(rule, _peer_bits(rule, bits)) for rule in tier] for tier in ruleset]
        self._relevant = sum({bits[group] for tier in ruleset for rule in tier for group in rule.groups})
        self._by_matches: dict[tuple[bool, ...], _PortTable] = {}
        self._default_table: _PortTable | None = None
        self.rows: dict[int | None, bytes] = {}  # its keys in TABLES, by class; None is for all other classes
        self.verdicts: set[bytes] = set()  # its keys in VERDICTS
        self.patterns: frozenset[str] = frozenset()
        self.pattern_rows: list[bytes] = []  # its keys in TABLES that lead to `for_patterns`
        self.for_patterns: list[_Rules] = []

    def add_patterns(
        self,
        patterns: frozenset[str],
        bits: Mapping[Group, int],
        classes: ClassIndex,
        rows: Entries,
        verdicts: Entries,
    ) -> None:
        """Adds the rules for addresses that the pod has learned under these patterns."""
        self.patterns = patterns
        for ruleset, served in rulesets_by_pattern(self.ruleset, patterns).items():
            self.for_patterns.append(rules := _Rules(ruleset, bits, self._version, self._ids))
            rules.add_classes(classes, rows, verdicts)
            for pattern in served:
                key = _TABLE_KEY.pack(
                    _ONE_CLASS_BITS, self._version, self.id | _BY_PATTERN, pattern_id(pattern)
                )
                if key not in rows:
                    self.pattern_rows.append(key)
                    rows[key] = _NUMBER.encode(rules.id)

    def add_classes(self, classes: ClassIndex, rows: Entries, verdicts: Entries) -> None:
        """Adds the entries that these classes need. Most share the default port table, and need no row."""
        parts: defaultdict[_PortTable, int] = defaultdict(int)
        for groups, part in classes.by_groups(self._relevant).items():
            parts[self._table_for(groups, verdicts)] |= part
        if not self._default_table:
            self._default_table = max(parts, key=lambda table: parts[table].bit_count())
            key = self.rows[None] = _TABLE_KEY.pack(_ANY_CLASS_BITS, self._version, self.id, 0)
            rows[key] = self._default_table.id
        for table in parts.keys() - {self._default_table}:
            table.classes.update(numbers := classes.numbers_in(parts[table]))
            for number in numbers:
                key = self.rows[number] = _TABLE_KEY.pack(_ONE_CLASS_BITS, self._version, self.id, number)
                rows[key] = table.id

    def remove_classes(self, numbers: set[int], rows: list[bytes], verdicts: list[bytes]) -> None:
        """Lists the keys of these classes' rows, and those of the port tables that only they had."""
        if not (numbers := numbers.intersection(self.rows)):
            return
        rows += map(self.rows.pop, numbers)
        for matches, table in list(self._by_matches.items()):
            table.classes -= numbers
            if not table.classes and table is not self._default_table:
                del self._by_matches[matches]
                self.verdicts.difference_update(table.verdicts)
                verdicts += table.verdicts

    def _table_for(self, groups: int, verdicts: Entries) -> _PortTable:
        matches = tuple(
            peers is None or any(groups & group and not groups & but for group, but in peers)
            for tier in self._tiers
            for _, peers in tier
        )
        if matches not in self._by_matches:
            number, each_match = next(self._ids), iter(matches)
            table = self._by_matches[matches] = _PortTable(_NUMBER.encode(number))
            matching = tuple(tuple(rule for rule in tier if next(each_match)) for tier in self.ruleset)
            for start, length, rule in port_table(matching):
                both = start.to_bytes(4, "big")  # the protocol, then the port
                key = _VERDICT_KEY.pack(
                    _BITS_BEFORE_PROTOCOL + length, self._version, number, both[:2], both[2:]
                )
                table.verdicts.append(key)
                verdicts[key] = _VERDICT.pack(
                    *((rule.id, rule.action is RuleAction.DENY) if rule else (0, 0))
                )
            self.verdicts.update(table.verdicts)
        return self._by_matches[matches]


def _fits(rules: _Rules | None) -> bool:
    return rules is None or bool(rules.rows)


def _peer_bits(rule: Rule, bits: Mapping[Group, int]) -> list[tuple[int, int]] | None:
    if rule.peers is None:
        return None
    return [(bits[peers.group], bits[peers.but] if peers.but else 0) for peers in rule.peers]


class PolicyVersion:
    """The entries of the four maps that bear one version number.

    Nothing is pointed at before it is whole, and no id is used twice. A packet may still be reading what has
    just lost its last pointer, so deleting that waits for `tidy`. Rules that would take a map past its limit
    are left without entries, which cuts off their pod alone. While any rules are under audit that raises
    MapFullError, since they must cost no pod its room. After a failed write it must not be used again.
    """

    def __init__(self, maps: Mapping[str, Map], number: int) -> None:
        self._maps, self.number = maps, number
        self._classes = Classes()
        self._ids = itertools.count(1)
        self._rules: dict[int, list[_Rules | None]] = {}  # by ifindex and direction
        self._unused: dict[str, list[bytes]] = {TABLES: [], VERDICTS: []}
        self._long_unused: dict[str, list[bytes]] = {}

    @property
    def is_empty(self) -> bool:
        return not self._rules

    @property
    def cut_off(self) -> set[int]:
        """The ifindexes whose rules have not fitted."""
        return {ifindex for ifindex, both in self._rules.items() if not all(map(_fits, both))}

    def change_groups(self, memberships: Mapping[Group, Membership]) -> None:
        self._apply_moves(self._classes.change(memberships))

    def remove_groups(self, groups: Iterable[Group]) -> None:
        """Forgets groups. Call it only once no subject names them."""
        self._apply_moves(self._classes.remove(groups))

    def change_subjects(self, subjects: Mapping[int, Subject | None]) -> None:
        """Writes or deletes the rules of pods, which are given by ifindex."""
        rows: Entries = {}
        verdicts: Entries = {}
        pointers: Entries = {}
        unwanted, by_key = [], _by_key(subjects)
        classes = ClassIndex(self._classes.all() if any(subjects.values()) else ())
        self._delete_unused_early()
        for key, wanted in by_key.items():  # first, so that all the room that they free is known
            if self._drop_outdated(key, wanted) and not wanted:
                unwanted.append(_SUBJECT_KEY.pack(key, self.number))
        for key, wanted in by_key.items():
            if wanted:
                both = self._rules.setdefault(key, [None, None])
                for direction, ruleset in enumerate(wanted.rulesets):
                    both[direction] = both[direction] or self._compile(
                        ruleset, wanted.patterns, classes, rows, verdicts
                    )
                value = {
                    "rulesets": [rules.id if rules else 0 for rules in both],
                    "skips_dns_cache": not (wanted.may_use_dns_cache and all(map(_fits, both))),
                    "has_audits": wanted.has_audits,
                }
                pointers[_SUBJECT_KEY.pack(key, self.number)] = MAPS[SUBJECTS].value.encode(value)
        if max(self._rules, default=0) > _AUDITED and self.cut_off:
            raise MapFullError(self._maps[TABLES])
        self._maps[VERDICTS].write_all(verdicts)
        self._maps[TABLES].write_all(rows)
        self._maps[SUBJECTS].delete_all(unwanted)
        self._maps[SUBJECTS].write_all(pointers)

    def tidy(self) -> None:
        """Delete what was unused at the last call already."""
        for name, keys in self._long_unused.items():
            self._maps[name].delete_all(keys)
        self._long_unused, self._unused = self._unused, {TABLES: [], VERDICTS: []}

    def _drop_outdated(self, key: int, subject: _Wanted | None) -> bool:
        """Keep only those of its rules that `subject` has too. Says whether it had any."""
        former = self._rules.pop(key, [])
        for direction, rules in enumerate(former):
            wanted = subject and (subject.rulesets[direction], subject.patterns)
            if rules and not ((rules.ruleset, rules.patterns) == wanted and _fits(rules)):
                self._retire(rules)
                former[direction] = None
        if former and subject:
            self._rules[key] = former
        return bool(former)

    def _retire(self, rules: _Rules) -> None:
        for each in (rules, *rules.for_patterns):
            self._unused[TABLES] += (*each.rows.values(), *each.pattern_rows)
            self._unused[VERDICTS] += each.verdicts

    def _delete_unused_early(self) -> None:
        """Deletes unused entries without waiting for `tidy`, if they would use up the maps' spare room."""
        for name in (TABLES, VERDICTS):
            if len(self._unused[name]) + len(self._long_unused.get(name, ())) > self._maps[name].limit:
                self.tidy()
                self.tidy()

    def _in_use(self) -> list[_Rules]:
        fitting = (rules for both in self._rules.values() for rules in both if rules and _fits(rules))
        return [each for rules in fitting for each in (rules, *rules.for_patterns)]

    def _overfull(self, in_use: list[_Rules]) -> Map | None:
        counts = {
            CLASSES: self._classes.prefix_count,
            TABLES: sum(len(rules.rows) + len(rules.pattern_rows) for rules in in_use),
            VERDICTS: sum(len(rules.verdicts) for rules in in_use),
        }
        return next((self._maps[name] for name, n in counts.items() if n > self._maps[name].limit), None)

    def _compile(
        self,
        ruleset: Ruleset,
        patterns: frozenset[str],
        classes: ClassIndex,
        rows: Entries,
        verdicts: Entries,
    ) -> _Rules | None:
        if not ruleset:
            return None
        rules = _Rules(ruleset, self._classes.bits, self.number, self._ids)
        own_rows: Entries = {}
        own_verdicts: Entries = {}
        rules.add_classes(classes, own_rows, own_verdicts)
        rules.add_patterns(patterns, self._classes.bits, classes, own_rows, own_verdicts)
        if self._overfull([*self._in_use(), rules, *rules.for_patterns]):
            return _Rules(ruleset, self._classes.bits, self.number, self._ids)
        rows |= own_rows
        verdicts |= own_verdicts
        return rules

    def _apply_moves(self, moves: Moves) -> None:
        if not any(moves):
            return
        rows: Entries = {}
        verdicts: Entries = {}
        in_use, added = self._in_use(), ClassIndex(moves.added)
        for rules in in_use if moves.added else ():
            rules.add_classes(added, rows, verdicts)
        if full := self._overfull(in_use):
            raise MapFullError(full)
        self._delete_unused_early()
        self._maps[VERDICTS].write_all(verdicts)
        self._maps[TABLES].write_all(rows)
        moved, key = moves.prefixes.items(), self._class_key
        self._maps[CLASSES].write_all({key(prefix): _NUMBER.encode(to.number) for prefix, to in moved if to})
        self._maps[CLASSES].delete_all([key(prefix) for prefix, to in moved if not to])
        emptied = {each.number for each in moves.emptied}
        for rules in in_use if emptied else ():
            rules.remove_classes(emptied, self._unused[TABLES], self._unused[VERDICTS])

    def _class_key(self, prefix: Prefix) -> bytes:
        if len(prefix) == 17:
            return _CLASS_KEY.pack(_BITS_BEFORE_IPV6 + prefix[-1], self.number, True, prefix[:-1])
        return _CLASS_KEY.pack(
            _BITS_BEFORE_IPV4 + prefix[-1], self.number, False, IPV4_MAPPED_PREFIX + prefix[:-1]
        )
