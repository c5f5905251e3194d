"""Compiling while the agent is still importing its libraries, on a pod's first start on a node."""

import logging
import multiprocessing
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, NamedTuple

from control.agent.options import Options
from control.agent.state_dir import lock_state_dir
from dataplane.ebpf.limits import Limits
from dataplane.ebpf.loader import load
from dataplane.errors import DataplaneError


class HeadStart(NamedTuple):
    lock: BinaryIO
    wait: Callable[[], None]


def begin_head_start(options: Options) -> HeadStart | None:
    """It only pins programs that nothing runs yet, which the backend then finds."""
    if not options.pod_dir or options.backend == "netlink" or options.rules_out_ipv6:
        return None
    try:
        if options.bpffs_dir.exists():
            return None
        lock = lock_state_dir(options.state_dir)
    except (DataplaneError, OSError):  # the usual start deals with it
        return None
    # The child shares the lock, so no other agent can load while it does.
    child = multiprocessing.get_context("fork").Process(target=_load, args=(options,), daemon=True)
    child.start()
    return HeadStart(lock, child.join)


def _load(options: Options) -> None:
    logging.disable()
    with suppress(DataplaneError, OSError):  # the backend meets the same fault, and explains it
        load(options.bpffs_dir, Limits(options.max_flows, options.max_frontends, options.max_backends))
