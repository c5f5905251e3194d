"""One pod's learned addresses, and the commands that bring them into the policy table's sets."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator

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
        self._written_as: dict[int, str] = {}  # the pod's own addresses in those elements, by family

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
        self._written_as |= {each.version: text_of(each) for each in self.own}
        if stale := {each for held in self._written.values() for each in held if each not in existing}:
            self._changed.update(self._written)
        for address in self._changed:
            before = {each: at for each, at in self._written.pop(address, {}).items() if each not in stale}
            for step, verb, name, element in self._steps(address, before):
                commands[step, verb, name].append(element)
        self._changed = set()
        return "".join(
            f"{verb} element {TABLE} {name} {{ {', '.join(elements)} }}\n"
            for (_, verb, name), elements in sorted(commands.items())
        )

    def _steps(self, address: bytes, before: dict[NameList, int]) -> Iterator[tuple[int, str, str, str]]:
        version = 4 if address.startswith(IPV4_MAPPED_PREFIX) else 6
        if version not in self._written_as:
            return
        key, now = f"{self._written_as[version]} . {address_text(address)}", int(time.monotonic())
        after: dict[NameList, int] = {}
        for pattern, expires in self.expiries.get(address, {}).items():
            after |= {
                each: max(expires, after.get(each, 0)) for each in self._lists if best_pattern(each, pattern)
            }
        for names in before.keys() | after.keys():
            if before.get(names) == after.get(names):
                continue
            valid, known = learned_sets(names, version)
            if names in before:
                # Older kernels do not renew an element, and deleting one that has just expired would fail.
                yield from ((0, "add", valid, f"{key} timeout 1m"), (1, "delete", valid, key))
            if (names in before) != (names in after):
                yield 2, "add" if names in after else "delete", known, key
            if (seconds := after.get(names, 0) - now) > 0:
                yield 2, "add", valid, f"{key} timeout {seconds}s"
        if after:
            self._written[address] = after
