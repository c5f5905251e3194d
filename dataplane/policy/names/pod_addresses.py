"""One pod's learned addresses, and the commands that bring them into the policy table's sets."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product

from dataplane.addresses import IPV4_MAPPED_PREFIX, Address, address_text
from dataplane.domain_names import best_pattern
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.sets import text_of
from dataplane.policy.spec import TABLE, learned_sets
from dataplane.policy_state import Subject

_SOON_SECONDS = 10  # an element that lasts longer can wait for the next periodic write

NameList = tuple[str, ...]


class PodAddresses:
    """It takes no lock. `expiries` has, by address, when it expires under each pattern."""

    def __init__(self) -> None:
        self.own: tuple[Address, ...] = ()
        self.subject, self.patterns = Subject(), frozenset[str]()
        self.expiries: dict[bytes, dict[str, int]] = {}
        self._lists: frozenset[NameList] = frozenset()
        self._changed: set[bytes] = set()
        self._written: dict[bytes, dict[NameList, int]] = {}
        self._written_as: tuple[Address, ...] = ()  # the pod's own addresses in those elements

    @property
    def is_unused(self) -> bool:
        return not (self.own or self._written)

    def set_subject(self, subject: Subject) -> None:
        self.subject, self.patterns = subject, subject.patterns
        if (lists := subject.name_lists) != self._lists:
            self._lists = lists
            self._changed.update(self.expiries)

    def learn(self, address: bytes, pattern: str, expires: int) -> bool:
        """Says whether a connection might be denied until the sets are written."""
        by_pattern = self.expiries.setdefault(address, {})
        former = by_pattern.get(pattern, 0)
        if expires > former:
            by_pattern[pattern] = expires
            self._changed.add(address)
        return former < time.monotonic() + _SOON_SECONDS

    def is_written(self, address: bytes) -> bool:
        return address not in self._changed

    def forget(self, addresses: Collection[bytes]) -> None:
        self._changed.update(addresses)
        for address in addresses:
            self.expiries.pop(address, None)

    def by_expiry(self) -> list[tuple[int, bytes]]:
        return sorted((max(each.values(), default=0), address) for address, each in self.expiries.items())

    def in_use(self) -> set[bytes]:
        """The addresses with which it has a connection."""
        servers = (flow.reply.source for own in self.own for flow in conntrack.flows_of(own))
        return {each if len(each) == 16 else IPV4_MAPPED_PREFIX + each for each in servers}

    def take_commands(self, existing: Collection[NameList]) -> str:
        """Brings the sets up to date. Those of all but the `existing` lists are new, and empty."""
        commands: dict[tuple[int, str, str], list[str]] = defaultdict(list)
        is_renumbered = self.own != self._written_as
        if is_renumbered or any(each not in existing for held in self._written.values() for each in held):
            self._changed.update(self._written, self.expiries)
        for address in self._changed:
            before = {each: at for each, at in self._written.pop(address, {}).items() if each in existing}
            if after := self._wanted(address):
                self._written[address] = after
            changes = (
                [(self._written_as, before, {}), (self.own, {}, after)]
                if is_renumbered
                else [(self.own, before, after)]
            )
            for change in changes:
                for step, verb, name, element in _steps(address, *change):
                    commands[step, verb, name].append(element)
        self._changed, self._written_as = set(), self.own
        return "".join(
            f"{verb} element {TABLE} {name} {{ {', '.join(elements)} }}\n"
            for (_, verb, name), elements in sorted(commands.items())
        )

    def _wanted(self, address: bytes) -> dict[NameList, int]:
        found: dict[NameList, int] = {}
        for pattern, expires in self.expiries.get(address, {}).items():
            covering = (each for each in self._lists if best_pattern(each, pattern))
            found |= {each: max(expires, found.get(each, 0)) for each in covering}
        return found


def _steps(
    address: bytes, own: Iterable[Address], before: Mapping[NameList, int], after: Mapping[NameList, int]
) -> Iterator[tuple[int, str, str, str]]:
    """Each is its turn in the transaction, a verb, a set and an element."""
    version, now = 4 if address.startswith(IPV4_MAPPED_PREFIX) else 6, int(time.monotonic())
    keys = [f"{text_of(each)} . {address_text(address)}" for each in own if each.version == version]
    for key, names in product(keys, before.keys() | after.keys()):
        if before.get(names) == after.get(names):
            continue
        valid, known = learned_sets(names, version)
        if names in before:
            # Older kernels do not renew an element, and deleting one that has just expired would fail.
            yield from ((0, "add", valid, f"{key} timeout 1m"), (1, "delete", valid, key))
        else:
            yield 2, "add", known, key
        if names not in after:
            yield 1, "delete", known, key
        elif after[names] > now:
            yield 2, "add", valid, f"{key} timeout {after[names] - now}s"
