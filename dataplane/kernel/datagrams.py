"""Receiving many datagrams with one system call, for which Python has no function."""

import ctypes
import errno
import mmap
import os
import socket

_libc = ctypes.CDLL(None, use_errno=True)


class _Vector(ctypes.Structure):
    """`struct iovec`."""

    _fields_ = (("base", ctypes.c_void_p), ("length", ctypes.c_size_t))


class _Header(ctypes.Structure):
    """`struct msghdr`."""

    _fields_ = (
        ("name", ctypes.c_void_p),
        ("name_length", ctypes.c_uint32),
        ("vectors", ctypes.c_void_p),
        ("vector_count", ctypes.c_size_t),
        ("control", ctypes.c_void_p),
        ("control_length", ctypes.c_size_t),
        ("flags", ctypes.c_int),
    )


class _Message(ctypes.Structure):
    """`struct mmsghdr`."""

    _fields_ = (("header", _Header), ("length", ctypes.c_uint))


class DatagramReader:
    """Room for `most` datagrams of up to `longest` bytes, and recvmmsg(2) to fill it.

    Each call to the kernel lets go of the GIL, and beside a busy thread it takes long to get that back.
    """

    def __init__(self, most: int, longest: int) -> None:
        self.most, self._starts = most, range(0, most * longest, longest)
        # Only the pages that get used take memory.
        self._room = mmap.mmap(-1, most * longest, mmap.MAP_PRIVATE)
        first = ctypes.addressof(ctypes.c_char.from_buffer(self._room))
        self._vectors = (_Vector * most)(*(_Vector(first + start, longest) for start in self._starts))
        self._messages = (_Message * most)()
        for message, vector in zip(self._messages, self._vectors, strict=True):
            message.header.vectors, message.header.vector_count = ctypes.addressof(vector), 1
        size = ctypes.sizeof(ctypes.c_uint)
        words = memoryview(self._messages).cast("B").cast("I")
        self._lengths = words[_Message.length.offset // size :: ctypes.sizeof(_Message) // size]

    def take(self, source: socket.socket) -> list[bytes]:
        """The datagrams that wait, as many as fit."""
        count = _libc.recvmmsg(source.fileno(), self._messages, self.most, int(socket.MSG_DONTWAIT), None)
        if count < 0:
            if (code := ctypes.get_errno()) == errno.EAGAIN:
                return []
            raise OSError(code, os.strerror(code))
        return [
            self._room[start : start + length]
            for start, length in zip(self._starts, self._lengths[:count], strict=False)
        ]
