"""Learning from the replies that pass by, within a budget: parsing one takes as long as a server's answer."""

import logging
import time

from cachetools import LRUCache

from dataplane.backend_dns import DnsReply
from dataplane.dns import messages
from dataplane.dns.cache import Cache
from dataplane.dns.messages import ParsedReply
from dataplane.dns.names import ResolvedNames
from dataplane.limits import Limits

log = logging.getLogger(__name__)

_MOST_CHARGED_TO_THE_NODE = 0.005  # seconds for one reply; the rest is charged only to its pod
_REMEMBERED_REPLIES = 1024
_ANSWER_COUNT = slice(6, 8)


class _Budget:
    """An allowance of CPU time, which refills at a share of one core.

    It counts time and not replies, since a crafted reply takes a thousand times as long as a usual one. It
    saves up at most one second's share, and an overdraft must be paid back.
    """

    def __init__(self, share: float) -> None:
        self._share = self._left = share
        self._filled = time.monotonic()

    def has_some(self) -> bool:
        now = time.monotonic()
        self._left, self._filled = min(self._share, self._left + (now - self._filled) * self._share), now
        return self._left > 0

    def charge(self, seconds: float) -> None:
        self._left -= seconds


class Learner:
    """Parses replies, and feeds the cache and the resolved names. Only the tap's thread calls it."""

    def __init__(self, names: ResolvedNames, cache: Cache | None, limits: Limits) -> None:
        self._names, self._cache, self._limits = names, cache, limits
        self._parsed: LRUCache[tuple[bytes, bytes], ParsedReply] = LRUCache(_REMEMBERED_REPLIES)
        self._node = _Budget(limits.dns_cpu_percent / 100)
        self._pods: LRUCache[bytes, _Budget] = LRUCache(limits.dns_clients)

    def take(self, replies: list[DnsReply]) -> None:
        for reply in replies:
            if (pod := self._pods.get(reply.client)) is None:
                pod = self._pods[reply.client] = _Budget(self._limits.dns_pod_cpu_percent / 100)
            if not (pod.has_some() and self._node.has_some()):
                continue
            started = time.thread_time()
            try:
                self._learn(reply)
            except Exception:  # any pod can have any bytes sent to itself, and must not end this thread
                log.debug("a DNS reply could not be read", exc_info=True)
            spent = time.thread_time() - started
            pod.charge(spent)
            self._node.charge(min(spent, _MOST_CHARGED_TO_THE_NODE))

    def _learn(self, reply: DnsReply) -> None:
        cache = self._cache
        query = cache.wanted_query(reply) if cache else b""
        if not query and not any(reply.message[_ANSWER_COUNT]):
            return
        content = reply.message[2:], query  # but for their IDs, replies repeat, also between pods
        if (parsed := self._parsed.get(content)) is None:
            parsed = self._parsed[content] = messages.read(reply.message, query)
        resolution, answer, lifetime = parsed
        if cache and answer and cache.learn(reply, answer, lifetime) and cache.is_shared and resolution:
            self._names.note_shared(resolution)
        if resolution:
            self._names.note_reply(reply.client, resolution, reply.received, reply.server)
