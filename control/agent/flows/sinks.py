"""Implements the destinations of the flow log: a rotating file, a pipe or standard output."""

import os
import select
import stat
from pathlib import Path
from typing import Protocol

from control.agent.flows.formatter import LINE_START

_STANDARD_OUTPUT = 1
_LONGEST_LINE = 1 << 16


class Sink(Protocol):
    """A destination for the flow log. It never leaves half a line behind."""

    def write(self, lines: bytes) -> int:
        """Write the first line or more, and return their size. It may block, or raise OSError."""


def open_sink(target: str, max_size: int, max_files: int) -> Sink:
    if target == "-":
        return Stream(None)
    path = Path(target)
    if path.is_fifo() or path.is_char_device():
        return Stream(path)
    return RotatingFile(Path(os.path.realpath(path)), max_size, max_files)


class Stream:
    """Writes to a pipe or a device, or to standard output if there is no path."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._descriptor = None if path else _STANDARD_OUTPUT

    def write(self, lines: bytes) -> int:
        if self._descriptor is None:  # opened late, since opening a pipe waits for its reader
            self._descriptor = os.open(str(self._path), os.O_WRONLY | os.O_NOCTTY)
        # A pipe takes this much whole or not at all, so neither a kill nor another writer splits a line.
        return _write_whole_lines(self._descriptor, _lines_within(lines, select.PIPE_BUF))


class RotatingFile:
    """Writes to `path`, and rotates it to `path.1` and so on: `max_files` in all, of `max_size` at most."""

    def __init__(self, path: Path, max_size: int, max_files: int) -> None:
        self._path, self._max_size = path, max_size
        self._names = [path, *(Path(f"{path}.{age}") for age in range(1, max_files))]
        self._descriptor = self._open()

    def write(self, lines: bytes) -> int:
        if self._was_moved():
            self._reopen()
        size = os.fstat(self._descriptor).st_size
        if size and size + lines.index(b"\n") >= self._max_size:
            self._rotate()
            size = 0
        return _write_whole_lines(self._descriptor, _lines_within(lines, self._max_size - size))

    def _open(self) -> int:
        descriptor = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o640)
        _cut_half_record(descriptor)
        return descriptor

    def _reopen(self) -> None:
        former, self._descriptor = self._descriptor, self._open()
        os.close(former)

    def _was_moved(self) -> bool:
        try:
            return not os.path.samestat(self._path.stat(), os.fstat(self._descriptor))
        except FileNotFoundError:
            return True

    def _rotate(self) -> None:
        self._names[-1].unlink(missing_ok=True)
        for age in reversed(range(len(self._names) - 1)):
            if self._names[age].exists():
                self._names[age].rename(self._names[age + 1])
        self._reopen()


def _lines_within(lines: bytes, size: int) -> bytes:
    """Return the leading lines that fit into `size` bytes, but at least one."""
    return lines[: lines.rfind(b"\n", 0, size) + 1 or lines.index(b"\n") + 1]


def _write_whole_lines(descriptor: int, lines: bytes) -> int:
    written = 0
    try:
        while written < len(lines):
            written += os.write(descriptor, lines[written:])
    except OSError:
        whole = lines.rfind(b"\n", 0, written) + 1
        if written > whole and stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.ftruncate(descriptor, os.lseek(descriptor, whole - written, os.SEEK_CUR))
        if not whole:
            raise
        return whole
    return written


def _cut_half_record(descriptor: int) -> None:
    """Remove the unfinished last line of an agent that was killed while it wrote."""
    size = os.fstat(descriptor).st_size
    tail = os.pread(descriptor, _LONGEST_LINE, max(0, size - _LONGEST_LINE)).rpartition(b"\n")[2]
    if tail and LINE_START.encode().startswith(tail[: len(LINE_START)]):
        os.ftruncate(descriptor, size - len(tail))
