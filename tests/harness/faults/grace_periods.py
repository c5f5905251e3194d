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
class Spell:
    began: float
    ended: float = math.inf


class Spells:
    def __init__(self):
        self.all = []

    @contextmanager
    def during(self):
        self.all.append(spell := Spell(time.monotonic()))
        try:
            yield
        finally:
            spell.ended = time.monotonic()

    def any_since(self, moment):
        return any(spell.ended >= moment for spell in self.all)
