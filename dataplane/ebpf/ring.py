"""Reading a pinned ring buffer."""

import mmap
import select
from pathlib import Path

from dataplane.ebpf import syscall

HEADER_SIZE = 8  # the kernel's, before each record


class Ring:
    """A ring buffer whose records are all of one size. It is read through mmap, many records at a time."""

    def __init__(self, pin: Path, stride: int) -> None:
        """`stride` is the size of a record with its header."""
        self._stride, self._descriptor, page = stride, syscall.open_pin(pin), mmap.PAGESIZE
        self._size = syscall.map_info(self._descriptor).capacity
        self.capacity = self._size // stride
        self._consumer = memoryview(mmap.mmap(self._descriptor, page)).cast("Q")
        # The kernel offers the data twice in a row. A record that wraps needs only the start of the second
        # copy, and all of it would count as resident memory.
        shared = memoryview(
            mmap.mmap(self._descriptor, page + self._size + stride, prot=mmap.PROT_READ, offset=page)
        )
        self._producer, self._data = shared[:page].cast("Q"), shared[page:]

    def wait(self) -> None:
        """Blocks until there is a record."""
        watch = select.poll()
        watch.register(self._descriptor, select.POLLIN)
        watch.poll()

    def take(self) -> bytes:
        """Consumes the finished records, and returns them with their headers."""
        return self._take_until_wrap() + self._take_until_wrap()

    def _take_until_wrap(self) -> bytes:
        position = self._consumer[0]
        start = position % self._size
        waiting = self._data[start : start + self._producer[0] - position]
        waiting = waiting[: len(waiting) - len(waiting) % self._stride]
        # A header holds the record's length, with a flag on top while it is being written.
        lengths = waiting.cast("I")[:: self._stride // 4].tolist()
        if lengths and max(lengths) > self._stride - HEADER_SIZE:
            waiting = waiting[: lengths.index(max(lengths)) * self._stride]
        batch = bytes(waiting)
        self._consumer[0] = position + len(batch)
        return batch
