"""Gives the backend the addresses that pods had learned before it had their rules with domain names.

They come from an earlier agent, from patterns that a change of policy has replaced, and from the lookups
that name flow records. So a connection to an allowed name stays open through all of those.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain

from control.agent.policy.learned_file import LearnedFile
from dataplane.addresses import Address, encode_address
from dataplane.domain_names import Learned, LearnedAddresses, NamespaceOf, ReadLearned, best_pattern
from dataplane.policy_state import Subject

PastLookups = Callable[[str], Iterable[Learned]]
"""What the pod on a link was given by the configured server, with names in place of patterns."""


class DomainNames:
    """Follows the pods' patterns on the loop's thread."""

    def __init__(self, file: LearnedFile, past_lookups: PastLookups) -> None:
        self._file, self._past_lookups = file, past_lookups
        self._patterns: dict[str, frozenset[str]] = {}
        self._changed_at: dict[str, float] = {}
        self._backend: LearnedAddresses | None = None

    @contextmanager
    def following(
        self, backend: LearnedAddresses, subjects: Mapping[str, Subject | None], namespace_of: NamespaceOf
    ) -> Iterator[None]:
        """Give the backend these changes within the block. Its first ones must be of all pods."""
        if is_new := backend is not self._backend:
            self._backend, self._patterns = backend, {}
            backend.start(self._file.append, namespace_of)
        saved = self._file.read() if is_new else {}
        replaced: dict[str, frozenset[str]] = {}
        for link, subject in subjects.items():
            former = self._patterns.pop(link, frozenset())
            self._changed_at.pop(link, None)
            if subject and (patterns := subject.patterns):
                self._patterns[link], self._changed_at[link] = patterns, time.time()
                replaced |= {link: former} if patterns != former else {}
        for link, former in replaced.items():
            self._carry_over(backend, link, former, saved.get(link, ()))
        yield
        for link, former in replaced.items():  # with what was learned meanwhile
            self._carry_over(backend, link, former, ())

    def _carry_over(
        self, backend: LearnedAddresses, link: str, former: frozenset[str], saved: Iterable[Learned]
    ) -> None:
        known = chain(saved, backend.read(link, former), self._past_lookups(link))
        found = ((each, best_pattern(self._patterns[link], each.pattern)) for each in known)
        backend.add([each._replace(pattern=pattern) for each, pattern in found if pattern])

    def inherit(self, read: ReadLearned) -> None:
        """Give the backend what the other one has learned for the pods' present patterns."""
        if self._backend:
            self._backend.add(self._of_all_pods(read))

    def last_change_of(self, link: str) -> float:
        """When the rules of a pod with patterns last changed, in seconds since 1970."""
        return self._changed_at.get(link, 0)

    def patterns_of(self, link: str) -> frozenset[str]:
        return self._patterns.get(link, frozenset())

    def learned_for(self, link: str, address: Address) -> set[str]:
        """The patterns under which the pod may now open a connection to an address."""
        held = self._backend.read(link, self.patterns_of(link)) if self._backend else ()
        packed, now = encode_address(address), time.monotonic()
        return {each.pattern for each in held if each.address == packed and each.expires > now}

    def maintain(self) -> None:
        if self._file.is_due:
            self.save()

    def save(self) -> None:
        """Write all that the backend holds, for the next agent, whose backend may be the other one."""
        if backend := self._backend:
            self._file.rewrite(lambda: self._of_all_pods(backend.read))

    def _of_all_pods(self, read: ReadLearned) -> list[Learned]:
        return [each for pair in self._patterns.items() for each in read(*pair)]
