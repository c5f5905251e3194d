"""What a process has used so far."""

import ctypes
import os
import time
from contextlib import suppress
from pathlib import Path

from control.lab.host import LabError
from control.lab.node import Node

_PARENT, _CHILDREN_TICKS = 1, slice(13, 15)  # in /proc/PID/stat, after the command's name
_IDLE_SECONDS = 20
_CALM_SHARE = 0.05
_LONGEST_UNREST_SECONDS = 300


def agent_pid(node: Node) -> int:
    assert node.agent
    return node.agent.pid


def cpu_seconds(pid: int) -> float:
    """A process's CPU time, with that of its ended children, such as the compiler and `nft`."""
    clock = ctypes.c_int()
    if code := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(code, os.strerror(code))
    children = sum(map(int, _stat(pid)[_CHILDREN_TICKS])) / os.sysconf("SC_CLK_TCK")
    return time.clock_gettime(clock.value) + children


def resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def idle_percent(pids: dict[str, int], rounds: int = 2) -> dict[str, list[float]]:
    """Sample the share of a core that each process uses while idle, all at the same time."""
    shares: dict[str, list[float]] = {name: [] for name in pids}
    for _ in range(rounds):
        before = {name: cpu_seconds(pid) for name, pid in pids.items()}
        time.sleep(_IDLE_SECONDS)
        for name, pid in pids.items():
            shares[name].append(100 * (cpu_seconds(pid) - before[name]) / _IDLE_SECONDS)
    return shares


def await_calm(pid: int) -> None:
    """Wait until the process has no child, and has used next to no CPU time for a second."""
    for _ in range(_LONGEST_UNREST_SECONDS):
        before = cpu_seconds(pid)
        time.sleep(1)
        if cpu_seconds(pid) - before < _CALM_SHARE and not _has_children(pid):
            return
    raise LabError(f"process {pid} is still busy after {_LONGEST_UNREST_SECONDS} s")


def _has_children(pid: int) -> bool:
    for other in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            if int(_stat(int(other.name))[_PARENT]) == pid:
                return True
    return False


def _stat(pid: int) -> list[str]:
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
