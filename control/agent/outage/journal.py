"""A file of objects that follows every change, at a cost in proportion to the change.

It begins with the length of its valid part, twice, which is raised once a change has been written whole.
Compressed frames follow: the stamp, and then batches of objects, each of one kind.
"""

import errno
import logging
import os
import shutil
import struct
import threading
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from control.model.objects import KINDS, Changes, Object, ObjectKey
from dataplane.files import write_atomically
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_VERSION = 1
_HEADER, _LENGTH = struct.Struct("<QQ"), struct.Struct("<I")
_BATCH = 500  # objects in a frame; other threads get to run between frames
_SLACK_BYTES = 1 << 18
_RESERVE_BYTES = 1 << 20  # of the file system, for the files that pods depend on
_RETRY_SECONDS = 5.0
_KINDS = {kind.__name__: kind for kind in KINDS}
# Not only the disk can fail: a manifest can hold a value that MessagePack cannot encode.
_UNWRITABLE = (OSError, ValueError, TypeError, OverflowError, RecursionError)
_UNREADABLE = (OSError, ValueError, KeyError, RecursionError, struct.error, zlib.error, msgspec.DecodeError)

Objects = dict[ObjectKey, Object]


class Journal:
    """A thread-safe file of objects. It holds every change that it was given, or else it does not exist.

    A file that was written under another `stamp` counts as missing.
    """

    def __init__(self, path: Path, stamp: str, problems: Problems) -> None:
        self._path, self._stamp, self._problems = path, _versioned(stamp), problems
        self._objects: Objects | None = None
        self._descriptor: int | None = None
        self._length = self._compact_length = 0
        self._next_try = 0.0
        self._since_copy: dict[ObjectKey, Object | None] | None = None  # while the file is written anew
        self._lock, self._rewriting = threading.Lock(), threading.Lock()

    def read(self) -> Objects | None:
        """The objects that an earlier agent left, or None."""
        try:
            frames = _frames_in(self._path.read_bytes())
            if next(frames, None) != self._stamp:
                log.info("%s is of another release, boot or configuration, and is not used", self._path)
                return None
            objects: Objects = {}
            for frame in frames:
                apply_to(objects, _decode(frame))
        except FileNotFoundError:
            return None
        except _UNREADABLE as error:
            log.warning("cannot use %s: %s", self._path, error)
            return None
        return objects

    def begin(self, objects: Objects) -> None:
        """Replace what an earlier agent left. The journal keeps the dict."""
        with self._rewriting:
            self._objects = objects
            self._rewrite()

    def adopt(self, objects: Objects) -> None:
        """Maintain the file from now on, given the objects that `read` returned."""
        with self._rewriting:
            self._objects = objects

    def restamp(self, stamp: str) -> None:
        with self._rewriting:
            self._stamp = _versioned(stamp)
            if self._objects is not None:
                self._rewrite()

    def append(self, changes: Changes) -> None:
        with self._lock:
            if self._objects is None or not changes:
                return
            apply_to(self._objects, changes)
            if self._since_copy is not None:
                self._since_copy.update(changes)
            if (descriptor := self._descriptor) is None:
                return
            try:
                content = _encode(changes.items())
                self._require_room(len(content))
                if os.pwrite(descriptor, content, self._length) < len(content):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                self._length += len(content)
                os.pwrite(descriptor, _HEADER.pack(self._length, self._length), 0)
            except _UNWRITABLE as error:
                self._give_up(error)

    def maintain(self) -> None:
        """Write the file anew if it has doubled, or is gone. Changes go on meanwhile."""
        with self._rewriting:
            with self._lock:
                is_due = (
                    self._objects is not None and time.monotonic() >= self._next_try and not self._is_fit()
                )
            if is_due:
                self._rewrite()

    def close(self) -> None:
        """Stop writing, and leave the file to the next agent."""
        with self._rewriting, self._lock:
            self._objects = None
            self._close_file()

    def _is_fit(self) -> bool:
        if self._descriptor is None or self._length > 2 * self._compact_length + _SLACK_BYTES:
            return False
        found = os.fstat(self._descriptor)
        return found.st_nlink > 0 and found.st_size == self._length

    def _rewrite(self) -> None:
        with self._lock:
            copy, since_copy = dict(self._objects or {}), dict[ObjectKey, Object | None]()
            self._since_copy = since_copy
        try:
            self._require_room(self._compact_length)  # before the work, which may be in vain many times
            content = _frame(self._stamp) + _encode(copy.items())
            with self._lock:
                content += _encode(since_copy.items())
                self._length = self._compact_length = _HEADER.size + len(content)
                self._require_room(self._length)
                write_atomically(self._path, _HEADER.pack(self._length, self._length) + content, 0o600)
                self._close_file()
                self._descriptor = os.open(self._path, os.O_WRONLY)
                self._problems.clear(self)
        except _UNWRITABLE as error:
            with self._lock:
                self._give_up(error)
        with self._lock:
            self._since_copy = None

    def _require_room(self, size: int) -> None:
        usage = shutil.disk_usage(self._path.parent)
        if usage.total and usage.free < size + min(_RESERVE_BYTES, usage.total // 4):
            raise OSError(errno.ENOSPC, "its file system is nearly full")

    def _give_up(self, error: Exception) -> None:
        """Delete the file, since one that is behind the kernel must not be found."""
        self._close_file()
        with suppress(OSError):  # then no agent can start in that folder either
            self._path.unlink()
        self._next_try = time.monotonic() + _RETRY_SECONDS
        cause = error.strerror if isinstance(error, OSError) else error
        self._problems.set(self, f"cannot keep the last known state in {self._path}: {cause}")

    def _close_file(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def apply_to(objects: Objects, changes: Changes) -> None:
    for key, item in changes.items():
        if item is None:
            objects.pop(key, None)
        else:
            objects[key] = item


def _versioned(stamp: str) -> bytes:
    return f"{_VERSION} {stamp}".encode()


def _encode(changes: Iterable[tuple[ObjectKey, Object | None]]) -> bytes:
    by_kind, frames = defaultdict[str, list[Any]](list), []
    for key, item in changes:
        batch = by_kind[name := key.kind.__name__]
        batch.append((key.namespace, key.name, item))
        if len(batch) == _BATCH:
            frames.append(_frame(msgspec.msgpack.encode((name, by_kind.pop(name)))))
    return b"".join([*frames, *(_frame(msgspec.msgpack.encode(rest)) for rest in by_kind.items())])


def _decode(frame: bytes) -> Changes:
    name, batch = msgspec.msgpack.decode(frame, type=tuple[str, msgspec.Raw])
    return {ObjectKey(_KINDS[name], *identity): item for *identity, item in _decoder_of(name).decode(batch)}


@cache
def _decoder_of(name: str) -> msgspec.msgpack.Decoder[Any]:
    kind: Any = _KINDS[name]
    return msgspec.msgpack.Decoder(list[tuple[str, str, kind | None]])


def _frame(content: bytes) -> bytes:
    packed = zlib.compress(content, 1)  # with a checksum
    return _LENGTH.pack(len(packed)) + packed


def _frames_in(content: bytes) -> Iterator[bytes]:
    (end, again), start = _HEADER.unpack_from(content), _HEADER.size
    if end != again or end > len(content):
        raise ValueError("it is damaged, or its end is missing")
    while start < end:
        (length,) = _LENGTH.unpack_from(content, start)
        start += _LENGTH.size + length
        unpacker = zlib.decompressobj()
        frame = unpacker.decompress(content[start - length : start])
        if start > end or unpacker.unused_data or not unpacker.eof:
            raise ValueError("it is damaged")
        yield frame
