"""What a process holds of memory, descriptors and threads."""

import re
import time
from pathlib import Path
from typing import NamedTuple

# The allocator keeps some of what a burst took.
SLACK_KIB = 16384


class ResourceUsage(NamedTuple):
    """A process's anonymous memory, open descriptors and threads."""

    kib: int
    descriptors: int
    threads: int

    @classmethod
    def of(cls, pid):
        """Take the least of several samples, since a request or a sweep holds more of each for a moment."""
        return cls(*map(min, zip(*(_look(pid) for _ in range(10)), strict=True)))

    def growth_since(self, before):
        limits = before._replace(kib=before.kib + SLACK_KIB)
        return [
            f"{name} grew from {old} to {new}"
            for name, old, new, limit in zip(self._fields, before, self, limits, strict=True)
            if new > limit
        ]


def _look(pid):
    time.sleep(0.03)
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    return int(status["RssAnon"]), len(list(Path(f"/proc/{pid}/fd").iterdir())), int(status["Threads"])
