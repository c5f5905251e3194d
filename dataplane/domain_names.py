"""The patterns of a policy's `domainNames`, and the addresses that pods have learned for them.

A pattern is a name or `*.` and a name. Patterns and names are in lower case, and have no final dot.
"""

import typing
import zlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from dataplane.addresses import Address

LONGEST_PATTERN = 246  # which fits into the key of a BPF trie
LONGEST_TTL = 7 * 86400


class Learned(NamedTuple):
    """An address that the DNS server has given to the pod on a link, for a name that a pattern covers.

    The address is in the form of a flow record's. `expires` is in seconds of the monotonic clock.
    """

    link: str
    pattern: str
    address: bytes
    expires: int


NamespaceOf = Callable[[str], Path | None]
"""Gives the network namespace of the pod on a link, if it is still there."""


ReadLearned = Callable[[str, Collection[str]], list[Learned]]
"""Lists what the pod on a link has learned under some patterns."""


class LearnedAddresses(typing.Protocol):
    """A backend's addresses for rules with domain names. It learns them from DNS replies by itself.

    An address that has expired is kept while there is room, for the connections that were opened in time.
    """

    def start(self, on_learned: Callable[[list[Learned]], None], namespace_of: NamespaceOf) -> None:
        """Begin to read replies. `on_learned` gets, on any thread, what a restart would otherwise lose."""

    def set_servers(self, servers: Collection[Address], least_seconds: int) -> None:
        """Set whose replies count, and for how long an address lasts at least."""

    def add(self, entries: Iterable[Learned]) -> None:
        """Take addresses from elsewhere. They count once `update_policy` has brought their pattern."""

    def read(self, link: str, patterns: Collection[str]) -> list[Learned]: ...


def covers(pattern: str, name: str) -> bool:
    """Whether a pattern matches a name, or every name that another pattern matches."""
    return name.endswith(pattern[1:]) if pattern[0] == "*" else name == pattern


def best_pattern(patterns: Collection[str], name: str) -> str | None:
    """The narrowest of the patterns that cover a name or a pattern."""
    labels = name.split(".")
    wider = (".".join(["*", *labels[start:]]) for start in range(1, len(labels)))
    return next((each for each in (name, *wider) if each in patterns), None)


def pattern_id(pattern: str) -> int:
    """The number by which the kernel knows a pattern. It is never 0."""
    return zlib.crc32(pattern.encode()) or 1
