"""What is wrong right now, as `dpctl status` and the log tell it."""

import logging
import threading
from collections.abc import Collection, Hashable, Iterable

_LONGEST_LINE = 500


def printable(text: str) -> str:
    """`text` with control characters escaped, so that it is safe in a log or on a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def one_line(text: str) -> str:
    """Make text from a file or a server fit for a log and a terminal."""
    if len(text) > _LONGEST_LINE:
        text = f"{text[: _LONGEST_LINE // 2]}...{text[-_LONGEST_LINE // 2 :]}"
    return printable(text)


class Problems:
    """The present problems, as lines by subject. Each is logged once when it appears, and when it goes."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._lines: dict[Hashable, tuple[str, ...]] = {}

    def set(self, subject: Hashable, *texts: str) -> None:
        """Replace what is wrong with `subject`."""
        if not texts:
            self.clear(subject)
            return
        lines = tuple(map(one_line, texts))
        with self._lock:
            known = set(self._lines.get(subject, ()))
            self._lines[subject] = lines
        for line in lines:
            if line not in known:
                self._log.warning("%s", line)

    def clear(self, subject: Hashable) -> None:
        with self._lock:
            lines = self._lines.pop(subject, ())
        for line in lines:
            self._log.info("no longer so: %s", line)

    def has(self, subject: Hashable) -> bool:
        return subject in self._lines

    def lines(self) -> list[str]:
        with self._lock:
            return sorted({line for lines in self._lines.values() for line in lines})


_NAMED = 5


def some_of(names: Iterable[object]) -> str:
    """The first few names and a count of the rest, so that a fault of thousands is still one line."""
    ordered = sorted(map(str, names))
    rest = f" and {len(ordered) - _NAMED} more" if len(ordered) > _NAMED else ""
    return ", ".join(ordered[:_NAMED]) + rest


def some_nodes(names: Collection[str]) -> str:
    """The first few of these Nodes, as in `Node a` or `Nodes a, b`."""
    return f"Node{'s' * (len(names) > 1)} {some_of(names)}"
