"""Stretches of time in which a check is excused."""

import math
import time
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime


def clock(moment=None):
    """A moment of the monotonic clock, or this one, as the agents' logs would write it."""
    ago = time.monotonic() - moment if moment else 0
    return datetime.fromtimestamp(time.time() - ago, UTC).strftime("%T.%f")[:-3]


@dataclass
class GracePeriod:
    """A stretch of the monotonic clock. It has no end while it lasts."""

    began: float
    ended: float = math.inf


class GracePeriods:
    """All the grace periods that one check has had."""

    def __init__(self):
        self.all = []

    @contextmanager
    def during(self):
        self.all.append(period := GracePeriod(time.monotonic()))
        try:
            yield
        finally:
            period.ended = time.monotonic()

    def any_since(self, moment):
        return any(period.ended >= moment for period in self.all)
