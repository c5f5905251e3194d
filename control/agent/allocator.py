"""Keeping the C library's allocator from holding on to free memory. Only glibc does, and has these calls."""

import ctypes
from contextlib import suppress

_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_SMALLEST_MAPPED_BLOCK = 1 << 19  # or each piece of the flow log would pay for new pages


def use_one_heap() -> None:
    """Have all threads share one heap, as they share the GIL, and keep large blocks out of it."""
    with suppress(AttributeError):
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, _SMALLEST_MAPPED_BLOCK)


def return_free_memory() -> None:
    """Give the system back what reading the cluster took for a while."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
