"""Trying, at the start, the commands of bpf(2) that the agent would first need much later.

A release's number says little: RHEL 9's 5.14 has the BPF of far later kernels.
"""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from dataplane.ebpf import syscall
from dataplane.errors import DataplaneError
from dataplane.layout import MAPS, TYPES

_ENOTSUPP = 524  # the kernel's own, which has no name outside it
_UNSUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP, _ENOTSUPP)
_WRITTEN_IN_BATCHES, _DELETED_IN_BATCHES = ("array", "hash", "lpm_trie"), ("hash", "lpm_trie")
_CONTEXT_SIZE = 192  # struct __sk_buff


def require_commands(maps: Mapping[str, int], describe_slot: int) -> None:
    """The arguments are descriptors. Empty batches change nothing, and neither does that program."""
    for kind, descriptor in {MAPS[name].type: each for name, each in maps.items()}.items():
        with _required(f"BPF_MAP_LOOKUP_BATCH for maps of type {kind}"):
            syscall.lookup_batch(descriptor, None, 0, 0, 0)
        if kind in _WRITTEN_IN_BATCHES:
            with _required(f"BPF_MAP_UPDATE_BATCH for maps of type {kind}"):
                syscall.update_batch(descriptor, b"", b"", 0)
        if kind in _DELETED_IN_BATCHES:
            with _required(f"BPF_MAP_DELETE_BATCH for maps of type {kind}"):
                syscall.delete_batch(descriptor, b"", 0)
    with _required("BPF_PROG_TEST_RUN"):
        request = TYPES["struct describe_request"].encode({})
        syscall.test_run(describe_slot, request, context=bytes(_CONTEXT_SIZE))


@contextmanager
def _required(command: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fault = (
            f"the kernel lacks {command}" if error.errno in _UNSUPPORTED else f"{command}: {error.strerror}"
        )
        raise DataplaneError(fault) from None
