"""Learning from the replies that pass by, within a budget: parsing one takes as long as a server's answer."""

import time
from collections import Counter

from cachetools import LRUCache

from dataplane.dns import messages
from dataplane.dns.cache import Cache
from dataplane.dns.messages import Resolution
from dataplane.dns.names import Names
from dataplane.dns.ports import Reply

PARSES_PER_SECOND = 500
PARSES_PER_POD_AND_SECOND = 100

_REMEMBERED_REPLIES = 1024
_ANSWER_COUNT = slice(6, 8)


class Learner:
    """For the tap's thread."""

    def __init__(self, names: Names, cache: Cache | None) -> None:
        self._names, self._cache = names, cache
        self._resolutions: LRUCache[bytes, Resolution] = LRUCache(_REMEMBERED_REPLIES)
        self._second = 0
        self._parses: Counter[bytes] = Counter()

    def take(self, replies: list[Reply]) -> None:
        for reply in replies:
            self._take(reply)

    def _take(self, reply: Reply) -> None:
        content = reply.message[2:]  # without the ID, a server repeats itself
        resolution = self._resolutions.get(content)
        may_name = resolution is None and any(reply.message[_ANSWER_COUNT])
        if self._has_budget(reply.client):
            cache = self._cache if self._cache and self._cache.wants(reply) else None
            if cache or may_name:
                resolution = self._parse(reply, cache)
        if resolution:
            self._resolutions[content] = resolution
            self._names.note(reply.client, resolution, reply.received)

    def _parse(self, reply: Reply, cache: Cache | None) -> Resolution | None:
        self._parses[reply.client] += 1
        if (message := messages.parse(reply.message)) is None:
            return None
        if cache:
            cache.learn(reply, message)
        return messages.resolution_of(message)

    def _has_budget(self, client: bytes) -> bool:
        if (second := int(time.monotonic())) != self._second:
            self._second, self._parses = second, Counter()
        return self._parses[client] < PARSES_PER_POD_AND_SECOND and self._parses.total() < PARSES_PER_SECOND
