"""The file in which the addresses for rules with domain names outlive the agent.

Each line is a JSON array of the format's version and a `Learned`. Lines are added as addresses are learned.
"""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

import msgspec

from dataplane.domain_names import Learned
from dataplane.files import write_atomically
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_SLACK_LINES = 4096
_decode = msgspec.json.Decoder(tuple[Literal[1], Learned]).decode


class LearnedFile:
    """Any thread may call it. A failure to write is reported, and tried again by the next `rewrite`."""

    def __init__(self, path: Path, problems: Problems) -> None:
        self._path, self._problems, self._lock = path, problems, threading.Lock()
        self._lines = self._compact_lines = 0

    @property
    def is_due(self) -> bool:
        """Whether it has doubled since it was last written whole, or lacks something."""
        return self._lines > 2 * self._compact_lines + _SLACK_LINES or self._problems.has(self)

    def read(self) -> dict[str, list[Learned]]:
        """The entries by link. A damaged line is left out, and its address is learned again."""
        found = defaultdict(list)
        try:
            lines = self._path.read_bytes().splitlines()
        except FileNotFoundError:
            lines = []
        except OSError as error:
            log.warning("cannot read %s: %s", self._path, error.strerror)
            lines = []
        for line in lines:
            with suppress(msgspec.DecodeError):
                if len((entry := _decode(line)[1]).address) == 16 and 0 <= entry.expires < 2**32:
                    found[entry.link].append(entry)
        self._lines = len(lines)
        return found

    def append(self, entries: list[Learned]) -> None:
        with self._writing(), self._path.open("ab") as file:
            self._lines += len(entries)
            file.write(_encode(entries))

    def rewrite(self, list_entries: Callable[[], list[Learned]]) -> None:
        with self._writing():
            if entries := list_entries():
                write_atomically(self._path, _encode(entries), 0o600)
            else:
                self._path.unlink(missing_ok=True)
            self._lines = self._compact_lines = len(entries)
            self._problems.clear(self)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except OSError as error:
                self._problems.set(
                    self, f"cannot keep the addresses of domain names in {self._path}: {error.strerror}"
                )


def _encode(entries: list[Learned]) -> bytes:
    # A line begins with its newline, so that it does not go on from one that a kill has cut short.
    return b"".join(b"\n" + msgspec.json.encode((1, each)) for each in entries)
