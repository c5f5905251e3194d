"""Compiling while the agent imports its libraries and reads the cluster, on its first start on a node."""

import ctypes
import logging
import multiprocessing
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from control.agent.startup.options import Options
from control.state_dir import lock_state_dir
from dataplane.ebpf.load.loader import load
from dataplane.errors import DataplaneError

_PR_SET_PDEATHSIG = 1


class Precompile(NamedTuple):
    """A running compiler: the state folder's lock, which it shares, and a function that waits for it."""

    lock: BinaryIO
    wait: Callable[[], None]


def start_precompile(options: Options) -> Precompile | None:
    """Start compiling, if this is a first start. It only pins programs, which the backend then finds."""
    if options.backend == "netlink" or options.rules_out_ipv6:
        return None
    try:
        if options.bpffs_dir.exists():
            return None
        _try_listening(*options.metrics_bind_address)  # the last flag that can still prove bad
        lock = lock_state_dir(options.state_dir)
    except (DataplaneError, OSError):  # the usual start deals with it
        return None
    # The child shares the lock, so no other agent can load while it does.
    child = multiprocessing.get_context("fork").Process(target=_load, args=(options,), daemon=True)
    child.start()
    return Precompile(lock, child.join)


def _try_listening(host: str, port: int) -> None:
    socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()


def _load(options: Options) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # or it would hold a killed agent's lock
    logging.disable()
    with suppress(DataplaneError, OSError):  # the backend meets the same fault, and explains it
        load(options.bpffs_dir, options.limits)
