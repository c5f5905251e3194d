"""Defines what a check reports: a problem, its remedy, and a command that is safe to paste."""

import os
import shlex
from typing import NamedTuple


class Finding(NamedTuple):
    """One fault and its remedy. `command` is a shell line that carries the remedy out, where one can."""

    problem: str
    remedy: str
    command: str | None = None


def shell(*words: object) -> str:
    """Join words into a shell command in which each stays one word, and that is safe to print."""
    return " ".join(_quote(str(word)) for word in words)


def _quote(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(word)) + "'"
