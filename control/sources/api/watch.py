"""Lists one kind of object and then watches it, for as long as the agent runs.

The `kubernetes` client's own `Watch` is not used: it asks for no bookmarks, has no read timeout, and raises
KeyError on an ERROR event unless it builds its models, which take six times as long as msgspec.
"""

import logging
import random
import threading
import time
from contextlib import closing
from http import HTTPStatus

import msgspec

from control.model.objects import Fields, Object, ObjectKey
from control.sources.api.connection import ApiConnection, Query
from control.sources.api.crds import CRD_PATH, crd_query, look_up_crd
from control.sources.api.credentials import Credentials
from control.sources.api.errors import ApiError, error_from_status
from control.sources.api.listing import Listing
from control.sources.api.store import Store, version_of
from control.sources.api.timing import ApiSettings, Backoff
from control.sources.resources import Resource
from control.sources.source import Deliver
from dataplane.problems import Problems

log = logging.getLogger(__name__)

# Our resource version is older than the server remembers, or newer than it has after a restore.
_VERSION_REFUSED = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_PAGE_GROWTH, _LARGEST_PAGE = 4, 1_000_000


class _Event(Fields, frozen=True):
    type: str
    object: msgspec.Raw


_EVENT = msgspec.json.Decoder(_Event)


class ResourceWatch:
    """The list-and-watch loop of one kind.

    Calls `deliver` after each list, even with nothing, and after events that changed something.
    """

    def __init__(
        self,
        resource: Resource,
        credentials: Credentials,
        settings: ApiSettings,
        problems: Problems,
        deliver: Deliver,
    ) -> None:
        self._resource = resource
        self._credentials = credentials
        self._settings = settings
        self._problems = problems
        self._deliver = deliver
        self._store = Store(resource.kind, problems)
        self._backoff = Backoff(settings.first_pause, settings.longest_pause)
        self._version = ""  # where to resume; without one, list
        self._path = resource.paths[0]
        self._listing: Listing | None = None  # one that was interrupted
        self._page_size = settings.page_size
        self._has_listed = self.is_served = False
        self._connection: ApiConnection | None = None
        self._stopped = threading.Event()

    def run(self) -> None:
        while not self._stopped.is_set():
            began = time.monotonic()
            asked_pause = self._attempt()
            if time.monotonic() - began > self._settings.longest_pause:
                self._backoff.reset()
                if asked_pause is None:
                    continue
            backoff = self._listing.backoff if self._listing else self._backoff
            self._stopped.wait((asked_pause or 0) + backoff.next_pause())

    def stop(self) -> None:
        self._stopped.set()
        if self._connection:
            self._connection.interrupt()

    def known_keys(self) -> list[ObjectKey]:
        """List the keys of the objects that exist now. Any thread may call it."""
        return self._store.known_keys()

    def _attempt(self) -> float | None:
        """List if need be, and watch until the request ends.

        Returns None if it ended well, or else the pause that the server has asked for, which may be zero.
        """
        resumed = bool(self._version)
        try:
            self._connection = ApiConnection(self._credentials.current(), self._settings.read_timeout)
            with closing(self._connection) as connection:
                if resumed or self._relist(connection):
                    self._watch(connection)
                else:
                    self._await_crd(connection)
        except ApiError as error:
            is_removed = self._resource.custom and error.code == HTTPStatus.NOT_FOUND
            if is_removed or error.code in _VERSION_REFUSED:
                self._version = ""
            if resumed and (is_removed or error.code == HTTPStatus.GONE):  # routine, and the server is up
                self._backoff.reset()
            elif error.code is None and self._credentials.uses_service and not self._has_listed:
                self._report(f"{error}. Without kube-proxy, give the server's own address with --api-server")
            else:
                self._report(str(error))
            return error.retry_after
        except msgspec.DecodeError as error:
            self._version = ""
            self._report(f"the answer is not a Kubernetes API server's: {error}")
        except Exception as error:  # if this thread ended, the node would go stale unnoticed
            log.exception("the watch of %s failed", self._resource.plural)
            self._version = ""
            self._report(repr(error))
        else:
            return None
        return 0

    def _relist(self, connection: ApiConnection) -> bool:
        """List all objects, and deliver the changes. Returns False if the kind's CRD is missing."""
        interrupted, self._listing = self._listing, None
        for listing in [interrupted] if interrupted else map(self._new_listing, self._resource.paths):
            try:
                self._version = listing.finish(connection)
            except ApiError as error:
                if self._resource.custom and error.code == HTTPStatus.NOT_FOUND:
                    continue
                if listing.should_retry(error):
                    self._listing = listing
                elif error.code == HTTPStatus.GONE:  # in as many pages, the next could expire as well
                    self._page_size = min(_PAGE_GROWTH * self._page_size, _LARGEST_PAGE)
                raise
            self._path, self._page_size = listing.path, self._settings.page_size
            self._deliver(self._store.replace(listing.found))
            self._has_listed = self.is_served = True
            return True
        self.is_served = False
        return False

    def _new_listing(self, path: str) -> Listing:
        query: Query = {**self._resource.selectors, "limit": self._page_size}
        backoff = Backoff(self._settings.first_pause, self._settings.longest_pause)
        return Listing(path, query, self._store, backoff)

    def _await_crd(self, connection: ApiConnection) -> None:
        """Watch for a missing CRD to appear, so that an absent kind costs no more than an empty one."""
        try:
            definition = look_up_crd(connection, self._resource)
        except ApiError as error:
            if error.code == HTTPStatus.FORBIDDEN:  # then the 404 is all there is to go by, and retries poll
                self._deliver(self._store.replace({}))
            raise
        if definition.served.intersection(self._resource.api_versions):
            raise ApiError("it is defined, but not served yet", HTTPStatus.NOT_FOUND)
        if not (definition.served and self._has_listed):  # else they still exist, so the last known stay
            self._deliver(self._store.replace({}))
        query = {**self._watch_query(definition.resource_version), **crd_query(self._resource)}
        # This watch is usually idle, and starting over costs three requests, so it gets a longer timeout.
        with connection.stream(CRD_PATH, query, extra_timeout=2 * self._settings.watch_length) as batches:
            if definition.served:
                self._report(f"the agent reads none of {', '.join(sorted(definition.served))}")
            else:
                self._problems.clear(self._resource)
            for lines in () if self._stopped.is_set() else batches:
                if any(event.type not in ("BOOKMARK", "ERROR") for event in map(_EVENT.decode, lines)):
                    self._backoff.reset()
                    return

    def _watch_query(self, version: str) -> Query:
        return {
            "watch": "true",
            **self._resource.selectors,
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": random.randint(self._settings.watch_length, 2 * self._settings.watch_length),
        }

    def _watch(self, connection: ApiConnection) -> None:
        with connection.stream(self._path, self._watch_query(self._version)) as batches:
            self._problems.clear(self._resource)
            if not self._stopped.is_set():  # `stop` may have come too early to interrupt this request
                for lines in batches:
                    self._take_events(lines)

    def _take_events(self, lines: list[bytes]) -> None:
        changes: dict[ObjectKey, Object | None] = {}
        try:
            for event in map(_EVENT.decode, lines):
                if event.type == "ERROR":
                    error = error_from_status(bytes(event.object))
                    if error.code not in _BUSY:  # a watch from here may fail the same way
                        self._version = ""
                    raise error
                if event.type == "DELETED":
                    changes.update(self._store.remove(event.object))
                elif event.type != "BOOKMARK":
                    changes.update(self._store.put(event.object))
                self._version = version_of(event.object)
        finally:
            if changes:  # the store has them, so no later list would find them again
                self._deliver(changes)

    def _report(self, cause: str) -> None:
        if not self._stopped.is_set():
            where = f"{self._resource.plural} at {self._credentials.url}"
            self._problems.set(self._resource, f"cannot watch {where}: {cause}")
