"""Describes a policy table's contents, and makes the commands that change them. It does no I/O."""

import hashlib
import socket
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from dataplane.kernel.netfilter.sets import Elements, disjoint, element_changes, no_elements
from dataplane.kernel.netfilter.syntax import FAMILIES, deletion_of
from dataplane.policy_state import Group, Membership, Memberships, Prefix, network_of

TABLE_NAME = "dataplane_policy"
TABLE = f"inet {TABLE_NAME}"
DELETION = deletion_of(TABLE)

Members = Mapping[Group, Set[Prefix]]

_AGAIN = "again_"
_FAMILY_BY_VERSION = {4: (socket.AF_INET, 5), 6: (socket.AF_INET6, 17)}  # and the size of a prefix


class Hook(NamedTuple):
    """Where a base chain is attached."""

    name: str
    priority: int

    def __str__(self) -> str:
        return f"type filter hook {self.name} priority {self.priority};"


@dataclass
class TableSpec:
    """The wanted contents of a policy table, or a part of them.

    `objects` holds the bodies of sets, maps and counters by kind and name. Base chains have `hooks`.
    Between two specs, only a chain's rules and a set's elements may differ under the same name.
    """

    chains: dict[str, tuple[str, ...]] = field(default_factory=dict)
    hooks: dict[str, Hook] = field(default_factory=dict)
    objects: dict[tuple[str, str], str] = field(default_factory=dict)
    groups: set[Group] = field(default_factory=set)
    name_lists: set[tuple[str, ...]] = field(default_factory=set)
    elements: Elements = field(default_factory=no_elements)

    def add_base_chain(self, name: str, hook: Hook, rules: tuple[str, ...]) -> None:
        """Adds the chain, and right after it an empty one for `transactions` to repeat its rules in."""
        self.chains |= {name: rules, _AGAIN + name: ()}
        self.hooks |= {name: hook, _AGAIN + name: hook._replace(priority=hook.priority + 1)}

    def has_elements_of(self, other: "TableSpec") -> bool:
        return all(
            each.items() <= self.elements.get(name, {}).items() for name, each in other.elements.items()
        )

    def include(self, part: "TableSpec") -> None:
        self.chains |= part.chains
        self.hooks |= part.hooks
        self.objects |= part.objects
        self.groups |= part.groups
        self.name_lists |= part.name_lists
        for name, members in part.elements.items():
            self.elements[name] |= members


def digest(text: str) -> str:
    """Returns a name that is the same for the same text, and holds none of it."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=10).hexdigest()


@lru_cache(maxsize=4096)
def set_name(group: Group, version: int) -> str:
    return f"{'networks' if group.of_networks else 'addresses'}{version}_{digest(group.name)}"


@lru_cache(maxsize=4096)
def learned_sets(names: tuple[str, ...], version: int) -> tuple[str, str]:
    """Returns the sets of a rule's domain names: for new connections, and for open ones.

    An element is a pod's address and one that it has learned. Only those of the first set expire.
    """
    suffix = f"{version}_{digest(' '.join(names))}"
    return f"valid{suffix}", f"known{suffix}"


def replacement(spec: TableSpec, members: Members, *, repeats: bool, additions: str = "") -> list[str]:
    """Returns the transactions that replace the table, whatever it holds, with `spec`."""
    first, *rest = transactions(TableSpec(), spec, members, {}, repeats=repeats, additions=additions)
    return [f"{DELETION}add table {TABLE}\n{first}", *rest]


def transactions(
    old: TableSpec,
    new: TableSpec,
    members: Members,
    memberships: Memberships,
    *,
    repeats: bool,
    additions: str = "",
) -> list[str]:
    """Returns the transactions that turn `old` into `new`. The first puts it in force, with `additions`.

    `members` already includes the changes in `memberships`.

    A packet that is in the table during a transaction goes on with the old rules but finds the new elements,
    so it may pass where both `old` and `new` deny it. With `repeats`, a later base chain judges every packet
    once more, until a second transaction.
    """
    if not repeats:
        return [script] if (script := _transition(old, new, members, memberships) + additions) else []
    copies = {_AGAIN + name: new.chains[name] for name in new.hooks if _AGAIN + name in new.hooks}
    return [
        _transition(old, replace(new, chains=new.chains | copies), members, memberships) + additions,
        "".join(f"flush chain {TABLE} {name}\n" for name in copies),
    ]


def _transition(old: TableSpec, new: TableSpec, members: Members, memberships: Memberships) -> str:
    changed = [name for name, rules in new.chains.items() if old.chains.get(name) != rules]
    gone = [name for name in old.chains if name not in new.chains]
    commands = [
        *(f"flush chain {TABLE} {name}\n" for name in (*changed, *gone) if name in old.chains),
        *(
            f"add {kind} {TABLE} {name} {{ {body} }}\n"
            for (kind, name), body in new.objects.items()
            if (kind, name) not in old.objects
        ),
        *(_new_sets(group, members.get(group, ())) for group in sorted(new.groups - old.groups)),
        *(
            _membership_commands(group, members.get(group, ()), membership)
            for group, membership in memberships.items()
            if membership and group in old.groups and group in new.groups
        ),
        *(
            f"add chain {TABLE} {name} {{ {new.hooks.get(name, '')} }}\n"
            for name in changed
            if name not in old.chains
        ),
        *(f"add rule {TABLE} {name} {rule}\n" for name in changed for rule in new.chains[name]),
        element_changes(TABLE, old.elements, new.elements),
        *(f"delete chain {TABLE} {name}\n" for name in gone),
        *(f"delete {kind} {TABLE} {name}\n" for kind, name in old.objects if (kind, name) not in new.objects),
        *(
            f"delete set {TABLE} {set_name(group, family.version)}\n"
            for group in old.groups - new.groups
            for family in FAMILIES
        ),
    ]
    return "".join(commands)


def _new_sets(group: Group, members: Collection[Prefix]) -> str:
    flags = "flags interval;" if group.of_networks else ""
    declarations = (
        f"add set {TABLE} {set_name(group, family.version)} {{ typeof {family.ip} saddr; {flags} }}\n"
        for family in FAMILIES
    )
    return "".join(declarations) + _elements("add", group, members)


def _membership_commands(group: Group, members: Collection[Prefix], membership: Membership) -> str:
    if not group.of_networks:
        return _elements("delete", group, membership.left) + _elements("add", group, membership.joined)
    if not (membership.left or membership.joined):
        return ""
    # nft mishandles deleting and adding neighbouring ranges in one transaction.
    flushes = (f"flush set {TABLE} {set_name(group, family.version)}\n" for family in FAMILIES)
    return "".join(flushes) + _elements("add", group, members)


def _elements(verb: str, group: Group, prefixes: Collection[Prefix]) -> str:
    listed = ((version, ",\n".join(_texts(group, prefixes, version))) for version in _FAMILY_BY_VERSION)
    return "".join(
        f"{verb} element {TABLE} {set_name(group, version)} {{ {texts} }}\n"
        for version, texts in listed
        if texts
    )


def _texts(group: Group, prefixes: Collection[Prefix], version: int) -> Iterable[str]:
    family, size = _FAMILY_BY_VERSION[version]
    if group.of_networks:
        return disjoint([network_of(each) for each in prefixes if len(each) == size], version)
    return [socket.inet_ntop(family, each[:-1]) for each in prefixes if len(each) == size]
