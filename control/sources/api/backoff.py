"""Pauses between attempts."""

import random


class Backoff:
    """Doubles up to `longest`, with jitter, so that a cluster's nodes do not all return at once."""

    def __init__(self, first: float, longest: float) -> None:
        self._first = first
        self._longest = longest
        self._ceiling = first

    def next_pause(self) -> float:
        pause = random.uniform(self._ceiling / 2, self._ceiling)
        self._ceiling = min(self._ceiling * 2, self._longest)
        return pause

    def reset(self) -> None:
        self._ceiling = self._first
