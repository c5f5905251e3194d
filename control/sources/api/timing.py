"""Defines the timeouts of requests to the API server, and the pauses between attempts."""

import random
from dataclasses import dataclass


class Backoff:
    """A pause that doubles up to `longest`, with jitter, so that the nodes do not all retry at once."""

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


@dataclass(frozen=True)
class ApiSettings:
    """The page size, timeouts and pauses of an `ApiSource`. Times are in seconds."""

    page_size: int = 500
    watch_length: int = 300  # the server ends a watch after one to two times this
    read_timeout: float = 75  # a watch gets a bookmark every minute, though not from every server
    first_pause: float = 0.5
    longest_pause: float = 20
    first_write_pause: float = 4  # long enough for the watch to show the write
    longest_write_pause: float = 120
