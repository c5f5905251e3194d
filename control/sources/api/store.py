"""The last good version of each object of one kind, which turns what the server says into differences."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec

from control.model.objects import Changes, Fields, Object, ObjectKey, key_of
from control.sources.api.connection import ApiConnection, ApiError, Query
from control.sources.api.timing import Backoff
from dataplane.problems import Problems


class _Identity(Fields, frozen=True):
    name: str = ""
    namespace: str = ""
    resource_version: str = ""


class _Header(Fields, frozen=True):
    metadata: _Identity


_HEADER = msgspec.json.Decoder(_Header)


def version_of(raw: msgspec.Raw) -> str:
    return _HEADER.decode(raw).metadata.resource_version


class Store:
    def __init__(self, kind: type[Object], problems: Problems) -> None:
        self._kind = kind
        self._decoder = msgspec.json.Decoder(kind)
        self._problems = problems
        self._objects: dict[ObjectKey, Object] = {}
        self._bad: set[ObjectKey] = set()

    def known_keys(self) -> list[ObjectKey]:
        return list(self._objects)

    def put(self, raw: msgspec.Raw) -> Changes:
        key, item = self.decode(raw)
        return self._keep(key, item)

    def remove(self, raw: msgspec.Raw) -> Changes:
        return self._forget(self._key_of(raw))

    def replace(self, found: Mapping[ObjectKey, Object | None]) -> Changes:
        """Take a whole list, as `decode` gave it."""
        changes: dict[ObjectKey, Object | None] = {}
        for key in (self._objects.keys() | self._bad) - found.keys():
            changes.update(self._forget(key))
        for key, item in found.items():
            changes.update(self._keep(key, item))
        return changes

    def decode(self, raw: msgspec.Raw) -> tuple[ObjectKey, Object | None]:
        """Stores nothing. A bad object is reported, and comes as None."""
        try:
            item = self._decoder.decode(raw)
        except (msgspec.ValidationError, UnicodeError) as error:
            key = self._key_of(raw)
            self._bad.add(key)
            self._problems.set(key, f"{key}: {error}; this version of it is skipped")
            return key, None
        key = key_of(item)
        self._absolve(key)
        known = self._objects.get(key)
        return key, known if known == item else item  # so that a relist holds no second copy

    def _keep(self, key: ObjectKey, item: Object | None) -> Changes:
        if item is None or self._objects.get(key) is item:
            return {}
        self._objects[key] = item
        return {key: item}

    def _forget(self, key: ObjectKey) -> Changes:
        self._absolve(key)
        return {key: None} if self._objects.pop(key, None) else {}

    def _absolve(self, key: ObjectKey) -> None:
        if key in self._bad:
            self._bad.remove(key)
            self._problems.clear(key)

    def _key_of(self, raw: msgspec.Raw) -> ObjectKey:
        identity = _HEADER.decode(raw).metadata
        return ObjectKey(self._kind, identity.namespace, identity.name)


# The server may never accept the page's token again, as after a restore of etcd.
_TRIES_OF_A_PAGE = 5


class _PageMetadata(Fields, frozen=True):
    resource_version: str
    next_page: str = msgspec.field(default="", name="continue")


class _Page(Fields, frozen=True):
    metadata: _PageMetadata
    items: list[msgspec.Raw] | None


_PAGE = msgspec.json.Decoder(_Page)


class Listing:
    """No resource version is named, so that a lagging server cannot take us back in time."""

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

    def survives(self, error: ApiError) -> bool:
        """Counts a failure, and tells whether to ask for the same page again."""
        if error.code == HTTPStatus.TOO_MANY_REQUESTS:  # starting over would only add to the load
            return self.has_begun
        self._failures += 1
        return self.has_begun and error.is_transient and self._failures < _TRIES_OF_A_PAGE
