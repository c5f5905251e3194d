"""Tracks the API server's addresses, and whether it answers."""

import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable
from urllib.parse import urlsplit

from control.sources.api.timing import Backoff
from dataplane.addresses import parse_address
from dataplane.state import Endpoint

_CUT_OFF_SECONDS = 3.0
_TURN_SECONDS = 10.0
_STALL_SECONDS = 2.0
_RESOLVE_SECONDS, _RETRY_SECONDS = 30.0, 2.0
# A name may give only some of its addresses at a time, and open connections keep the one they had.
_ADDRESS_MEMORY_SECONDS = 3600.0


class ApiReachability:
    """Resolves the API server's URLs, and notes whether requests get answers. Any thread may use it.

    `urls` returns all that the agent or the kubelet may dial, and `addresses` is what they resolve to. If
    `may_use_fallbacks`, a request that gets no answer at its URL is tried at one of the `fallbacks`.
    """

    def __init__(self, urls: Callable[[], Iterable[str]]) -> None:
        self.addresses: frozenset[Endpoint] = frozenset()
        self.fallbacks: Collection[Endpoint] = ()
        self.may_use_fallbacks = False
        self._urls = urls
        self._last_seen: dict[Endpoint, float] = {}
        self._failing_since: float | None = None
        self._last_progress = time.monotonic()
        self._stopped = threading.Event()

    @property
    def should_bypass_services(self) -> bool:
        """Whether to try without the Services at `addresses`, since requests get no answer.

        The answer alternates every few seconds, because such a Service may also be the only way there.
        """
        if (since := self._failing_since) is None:
            return False
        cut_off_for = time.monotonic() - since - _CUT_OFF_SECONDS
        return cut_off_for > 0 and cut_off_for % (2 * _TURN_SECONDS) < _TURN_SECONDS

    def is_stalled(self) -> bool:
        """Whether no page of a list has come lately."""
        return time.monotonic() - self._last_progress > _STALL_SECONDS

    def note_answer(self) -> None:
        self._failing_since = None

    def note_failure(self) -> None:
        self._failing_since = self._failing_since or time.monotonic()

    def note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def start(self) -> None:
        self.note_progress()
        self._resolve(socket.AI_NUMERICHOST)
        threading.Thread(target=self._keep_resolving, name="resolve", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _keep_resolving(self) -> None:
        backoff = Backoff(_RETRY_SECONDS, _RESOLVE_SECONDS)
        while not self._stopped.is_set():
            if is_resolved := self._resolve():
                backoff.reset()
            self._stopped.wait(_RESOLVE_SECONDS if is_resolved else backoff.next_pause())

    def _resolve(self, flags: int = 0) -> bool:
        """Update `addresses`. If a name does not resolve, forget no address and return False."""
        now, answers = time.monotonic(), [_addresses_of(url, flags) for url in self._urls()]
        self._last_seen.update((address, now) for answer in answers for address in answer)
        if all(answers):
            oldest = now - _ADDRESS_MEMORY_SECONDS
            self._last_seen = {address: seen for address, seen in self._last_seen.items() if seen > oldest}
        self.addresses = frozenset(self._last_seen)
        return all(answers)


def _addresses_of(url: str, flags: int) -> list[Endpoint]:
    try:
        parts = urlsplit(url)
        port = parts.port or (80 if parts.scheme == "http" else 443)
        found = socket.getaddrinfo(parts.hostname, port, type=socket.SOCK_STREAM, flags=flags)
        return [Endpoint(parse_address(str(place[0]).partition("%")[0]), port) for *_, place in found]
    except (OSError, ValueError):
        return []
