"""What a check reports."""

import os
import shlex
from collections.abc import Iterable
from typing import NamedTuple

_NAMED = 5


class Finding(NamedTuple):
    """`command` is a shell line that carries the remedy out, where one can."""

    problem: str
    remedy: str
    command: str | None = None


def shell(*words: object) -> str:
    """A command whose every word stays one word, and that is safe to print."""
    return " ".join(_quote(str(word)) for word in words)


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"


def some_of(names: Iterable[object]) -> str:
    """One fault may touch thousands of entries, and should still be one line."""
    ordered = sorted(map(str, names))
    rest = f" and {len(ordered) - _NAMED} more" if len(ordered) > _NAMED else ""
    return ", ".join(ordered[:_NAMED]) + rest
