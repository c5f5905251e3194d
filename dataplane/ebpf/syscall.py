"""bpf(2), for everything but compiling. Commands and offsets are those of linux/bpf.h."""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

_SYSCALL_NUMBERS = {"x86_64": 321, "aarch64": 280, "riscv64": 280, "ppc64le": 361, "s390x": 351}
_ATTRIBUTE_SIZE = 128

_libc = ctypes.CDLL(None, use_errno=True)

Buffer = ctypes.Array[ctypes.c_char]


class _Command(IntEnum):
    MAP_LOOKUP_ELEM = 1
    MAP_UPDATE_ELEM = 2
    MAP_DELETE_ELEM = 3
    OBJ_PIN = 6
    OBJ_GET = 7
    PROG_TEST_RUN = 10
    PROG_GET_FD_BY_ID = 13
    OBJ_GET_INFO_BY_FD = 15
    MAP_LOOKUP_BATCH = 24
    MAP_UPDATE_BATCH = 26
    MAP_DELETE_BATCH = 27
    LINK_CREATE = 28


class MapInfo(NamedTuple):
    """The part of `struct bpf_map_info` that the agent reads."""

    id: int
    key_size: int
    value_size: int
    capacity: int


class ProgramInfo(NamedTuple):
    """The part of `struct bpf_prog_info` that the agent reads."""

    id: int
    name: str
    verified_instructions: int


class RunResult(NamedTuple):
    """What a test run returned, and what it made of the packet and the context."""

    verdict: int
    packet: bytes
    context: bytes
    nanoseconds: int


def _buffer(data: bytes | int) -> Buffer:
    return (
        ctypes.create_string_buffer(data, len(data)) if isinstance(data, bytes) else (ctypes.c_char * data)()
    )


def _attributes(layout: str, *fields: int | Buffer | None) -> Buffer:
    """Builds a `union bpf_attr`.

    The caller keeps the buffers among `fields` alive until the call has returned.
    """
    attributes = _buffer(_ATTRIBUTE_SIZE)
    numbers = [f if isinstance(f, int) else 0 if f is None else ctypes.addressof(f) for f in fields]
    struct.pack_into(layout, attributes, 0, *numbers)
    return attributes


def _call(command: _Command, attributes: Buffer) -> int:
    if platform.machine() not in _SYSCALL_NUMBERS:
        raise OSError(errno.ENOSYS, f"bpf(2) is not known on {platform.machine()}")
    result: int = _libc.syscall(_SYSCALL_NUMBERS[platform.machine()], command, attributes, len(attributes))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _finds(command: _Command, attributes: Buffer) -> bool:
    """Makes the call, and returns False where the kernel says ENOENT."""
    try:
        _call(command, attributes)
    except FileNotFoundError:
        return False
    return True


def open_pin(path: Path) -> int:
    name = _buffer(os.fsencode(path) + b"\0")
    return _call(_Command.OBJ_GET, _attributes("Q", name))


@contextmanager
def opened(path: Path) -> Iterator[int]:
    descriptor = open_pin(path)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def pin(descriptor: int, path: Path) -> None:
    name = _buffer(os.fsencode(path) + b"\0")
    _call(_Command.OBJ_PIN, _attributes("QI", name, descriptor))


def _info(descriptor: int) -> Buffer:
    info = _buffer(256)
    _call(_Command.OBJ_GET_INFO_BY_FD, _attributes("IIQ", descriptor, len(info), info))
    return info


def map_info(descriptor: int) -> MapInfo:
    return MapInfo(*struct.unpack_from("4I", _info(descriptor), 4))


def pinned_map_info(path: Path) -> MapInfo:
    with opened(path) as descriptor:
        return map_info(descriptor)


def memory_of(descriptor: int) -> int:
    """What the kernel counts for a map, in bytes."""
    return int(Path(f"/proc/self/fdinfo/{descriptor}").read_text().partition("memlock:")[2].split()[0])


def program_info(descriptor: int) -> ProgramInfo:
    """Describes a loaded program. Kernels before 5.16 do not count the verifier's steps, and leave 0."""
    number, name, steps = struct.unpack_from("4xI56x16s136xI", _info(descriptor))
    return ProgramInfo(number, name.rstrip(b"\0").decode(), steps)


def open_program(program_id: int) -> int:
    return _call(_Command.PROG_GET_FD_BY_ID, _attributes("I", program_id))


def create_link(program: int, ifindex: int, attach_type: int) -> int:
    """Attaches a program to a network interface, for as long as the returned descriptor is open."""
    return _call(_Command.LINK_CREATE, _attributes("III", program, ifindex, attach_type))


def lookup(descriptor: int, key: bytes, value_size: int) -> bytes | None:
    wanted, value = _buffer(key), _buffer(value_size)
    return (
        value.raw if _finds(_Command.MAP_LOOKUP_ELEM, _attributes("IQQ", descriptor, wanted, value)) else None
    )


def update(descriptor: int, key: bytes, value: bytes) -> None:
    buffers = _buffer(key), _buffer(value)
    _call(_Command.MAP_UPDATE_ELEM, _attributes("IQQ", descriptor, *buffers))


def delete(descriptor: int, key: bytes) -> None:
    """Deletes an entry. A key that is not there is no error."""
    wanted = _buffer(key)
    _finds(_Command.MAP_DELETE_ELEM, _attributes("IQ", descriptor, wanted))


def update_batch(descriptor: int, keys: bytes, values: bytes, count: int) -> None:
    buffers = _buffer(keys), _buffer(values)
    _call(_Command.MAP_UPDATE_BATCH, _attributes("4QII", None, None, *buffers, count, descriptor))


def delete_batch(descriptor: int, keys: bytes, count: int) -> None:
    """Deletes entries. It fails at the first key that is not there."""
    wanted = _buffer(keys)
    _call(_Command.MAP_DELETE_BATCH, _attributes("4QII", None, None, wanted, None, count, descriptor))


def lookup_batch(
    descriptor: int, position: bytes | None, key_size: int, value_size: int, most: int
) -> tuple[bytes, bytes, bytes | None]:
    """The keys and values from `position` on, and the next position, or None at the end."""
    start = None if position is None else _buffer(position)
    following, keys, values = _buffer(max(key_size, 8)), _buffer(key_size * most), _buffer(value_size * most)
    attributes = _attributes("4QII", start, following, keys, values, most, descriptor)
    more = _finds(_Command.MAP_LOOKUP_BATCH, attributes)
    (count,) = struct.unpack_from("I", attributes, 32)
    return keys.raw[: count * key_size], values.raw[: count * value_size], following.raw if more else None


def test_run(
    descriptor: int, packet: bytes, repeat: int = 1, context: bytes = b"", flags: int = 0
) -> RunResult:
    """Run a program on a made-up packet. It really writes its maps, but nothing is sent."""
    given, result = _buffer(packet), _buffer(len(packet) + 512)
    given_context, result_context = (_buffer(context), _buffer(256)) if context else (None, None)
    attributes = _attributes(
        "4IQQ4IQQI",
        *(descriptor, 0, len(given), len(result), given, result),
        *(repeat, 0, len(context), 256 if context else 0, given_context, result_context, flags),
    )
    while True:
        with suppress(InterruptedError):  # any signal ends the repeats, and ours may be run again
            _call(_Command.PROG_TEST_RUN, attributes)
            break
    verdict, length, nanoseconds = struct.unpack_from("4xI4xI20xI", attributes)
    return RunResult(verdict, result.raw[:length], result_context.raw if result_context else b"", nanoseconds)
