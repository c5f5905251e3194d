"""Lists all objects of one kind, page by page, and resumes after a page has failed."""

from http import HTTPStatus

import msgspec

from control.model.objects import Fields, Object, ObjectKey
from control.sources.api.connection import ApiConnection, Query
from control.sources.api.errors import ApiError
from control.sources.api.store import Store
from control.sources.api.timing import Backoff

# Retries are limited, since the server may never accept the page's token again, as after a restore of etcd.
_TRIES_OF_A_PAGE = 5


class _PageMetadata(Fields, frozen=True):
    resource_version: str
    next_page: str = msgspec.field(default="", name="continue")


class _Page(Fields, frozen=True):
    metadata: _PageMetadata
    items: list[msgspec.Raw] | None


_PAGE = msgspec.json.Decoder(_Page)


class Listing:
    """One paginated list request in progress.

    It names no resource version, so that a lagging server cannot take us back in time.
    """

    def __init__(self, path: str, query: Query, store: Store, backoff: Backoff) -> None:
        self.path, self.backoff = path, backoff
        self.found: dict[ObjectKey, Object | None] = {}
        self._query, self._store = query, store
        self._failures = 0

    @property
    def has_begun(self) -> bool:
        return "continue" in self._query

    def finish(self, connection: ApiConnection) -> str:
        """Read the remaining pages into `found`, and return the list's resource version."""
        while True:
            page = _PAGE.decode(connection.get(self.path, self._query))
            self.found.update(map(self._store.decode, page.items or ()))
            if not page.metadata.next_page:
                return page.metadata.resource_version
            self._query = {**self._query, "continue": page.metadata.next_page}
            self._failures = 0
            self.backoff.reset()

    def should_retry(self, error: ApiError) -> bool:
        """Count a failure, and tell whether to ask for the same page again."""
        if error.code == HTTPStatus.TOO_MANY_REQUESTS:  # starting over would only add to the load
            return self.has_begun
        self._failures += 1
        return self.has_begun and error.is_transient and self._failures < _TRIES_OF_A_PAGE
