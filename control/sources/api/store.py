"""Turns what the API server sends into changes, by comparing it with what it sent before."""

from collections.abc import Mapping

import msgspec

from control.model.objects import Changes, Fields, Object, ObjectKey, key_of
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
    """Holds the last good version of each object of one kind. Its methods return only real changes."""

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
        """Decode an object without storing it. A bad one is reported, and returned as None."""
        try:
            item = self._decoder.decode(raw)
        except (msgspec.ValidationError, UnicodeError) as error:
            key = self._key_of(raw)
            self._bad.add(key)
            self._problems.set(key, f"{key}: {error}; this version of it is skipped")
            return key, None
        key = key_of(item)
        self._clear_problem(key)
        known = self._objects.get(key)
        return key, known if known == item else item  # so that a relist holds no second copy

    def _keep(self, key: ObjectKey, item: Object | None) -> Changes:
        if item is None or self._objects.get(key) is item:
            return {}
        self._objects[key] = item
        return {key: item}

    def _forget(self, key: ObjectKey) -> Changes:
        self._clear_problem(key)
        return {key: None} if self._objects.pop(key, None) else {}

    def _clear_problem(self, key: ObjectKey) -> None:
        if key in self._bad:
            self._bad.remove(key)
            self._problems.clear(key)

    def _key_of(self, raw: msgspec.Raw) -> ObjectKey:
        identity = _HEADER.decode(raw).metadata
        return ObjectKey(self._kind, identity.namespace, identity.name)
