"""Reading the ring buffer of flow records, which are all of one size."""

import mmap
import os
from pathlib import Path

from dataplane.ebpf import syscall
from dataplane.observation import RECORD

_HEADER_SIZE = 8


class Ring:
    def __init__(self, pin: Path) -> None:
        descriptor = syscall.open_pin(pin)
        try:
            self._size = syscall.map_info(descriptor).capacity
            page = mmap.PAGESIZE
            self._consumer = memoryview(mmap.mmap(descriptor, page)).cast("Q")
            # The kernel maps the data twice in a row, so a stretch that wraps reads as one.
            shared = memoryview(
                mmap.mmap(descriptor, page + 2 * self._size, prot=mmap.PROT_READ, offset=page)
            )
        finally:
            os.close(descriptor)
        self._producer, self._data = shared[:page].cast("Q"), shared[page:]

    def take(self) -> bytes:
        position = self._consumer[0]
        start = position % self._size
        waiting = self._data[start : start + self._producer[0] - position]
        # A header holds the record's length, with a flag on top while it is being written.
        lengths = waiting.cast("I")[:: RECORD.size // 4].tolist()
        if lengths and max(lengths) > RECORD.size - _HEADER_SIZE:
            waiting = waiting[: lengths.index(max(lengths)) * RECORD.size]
        batch = bytes(waiting)
        self._consumer[0] = position + len(batch)
        return batch
