"""A cgroup of a node's own in every hierarchy, so that its kubelet sees and changes no other."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_EMPTYING_SECONDS = 60


class Hierarchy(NamedTuple):
    """A mounted cgroup file system."""

    point: Path
    kind: str
    options: str


class Cgroups:
    """A cgroup of one name in every hierarchy."""

    def __init__(self, name: str) -> None:
        self.hierarchies = list(_mounted())
        self.folders = [_parent_in(hierarchy) / name for hierarchy in self.hierarchies]

    def create(self) -> None:
        for folder in self.folders:
            folder.mkdir()
            for setting in ("cpuset.cpus", "cpuset.mems"):  # version 1 admits no process without them
                if (folder / setting).exists() and (folder / "tasks").exists():
                    (folder / setting).write_text((folder.parent / setting).read_text())

    def remove(self) -> None:
        """Remove the cgroups, once the processes that were killed have left them."""
        deadline = time.monotonic() + _EMPTYING_SECONDS
        while left := [path for folder in self.folders for path, _, _ in os.walk(folder, topdown=False)]:
            if time.monotonic() > deadline:
                raise TimeoutError(f"processes remain in the cgroup {left[0]}")
            for path in left:
                with suppress(OSError):
                    Path(path).rmdir()
            time.sleep(0.05)


def _mounted() -> Iterator[Hierarchy]:
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, point, kind, options, *_ = line.split()
        if kind in ("cgroup", "cgroup2") and point.startswith("/sys/fs/cgroup"):
            yield Hierarchy(Path(point), kind, options)


def _parent_in(hierarchy: Hierarchy) -> Path:
    """Where a new cgroup goes: below this process's own, so that its limits hold.

    In version 2, that one may not hand controllers on.
    """
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers.split(",")[0] in hierarchy.options.split(","):
            own = hierarchy.point / path.lstrip("/")
            return own if own.is_dir() else hierarchy.point  # a container may see only its own
    return hierarchy.point
