"""The objects that one file defines."""

import difflib
import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from control.model.objects import Fields, PolicyObject, Service
from control.sources.manifests.conversion import convert
from control.sources.manifests.documents import (
    BrokenFileError,
    Document,
    at_line,
    json_documents,
    yaml_documents,
)
from control.sources.manifests.kinds import Endpoints, Item, ItemKey, Pod, SelectingService, Selection
from control.sources.resources import RESOURCES

Json = dict[str, Any]


class _Kind(NamedTuple):
    struct: type[Item]
    api_versions: tuple[str, ...]
    namespaced: bool = True


_VALID_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")
# They are easily mixed up, and no other project's policies are in them.
_POLICY_GROUPS = ("networking.k8s.io", "policy.networking.k8s.io", "k8s.cni.cncf.io", "extensions")
_KINDS = {
    kind.struct.__name__.lower(): kind
    for kind in (
        *(_Kind(resource.kind, resource.api_versions, resource.namespaced) for resource in RESOURCES),
        _Kind(Pod, ("v1",)),  # in place of the model's, which has too little to make slices from
        _Kind(Endpoints, ("v1",)),
    )
}


class _Name(Fields, frozen=True):
    name: str = ""
    namespace: str = ""


class _Named(Fields, frozen=True):
    metadata: _Name = _Name()


class _Selecting(Fields, frozen=True):
    spec: Selection


@dataclass
class Contents:
    """`is_manifest` is false for an empty file, and for data with nothing of Kubernetes in it."""

    items: dict[ItemKey, Item] = field(default_factory=dict)
    skipped: set[ItemKey] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    is_manifest: bool = False


def parse(name: str, data: bytes) -> Contents:
    """Raises BrokenFileError if it cannot tell which objects the file means."""
    contents = Contents()
    only_comments = b"#" in data
    for document in json_documents(data) if name.lower().endswith(".json") else yaml_documents(data):
        if document.value is not None:
            only_comments = False
            for value, line in _objects_in(document):
                contents.is_manifest = True
                _add(contents, value, line)
    contents.is_manifest |= only_comments
    return contents


def _objects_in(document: Document) -> Iterator[tuple[Json, int | None]]:
    """Each object with its line, and after a list its items."""
    if not isinstance(document.value, (dict, list)):
        raise BrokenFileError("expected an object, found plain text", document.line)
    top = document.value if isinstance(document.value, list) else [document.value]
    pending = [
        each for each in reversed(top) if isinstance(each, dict) and ("kind" in each or "metadata" in each)
    ]
    while pending:
        value = pending.pop()
        line = document.lines.get(id(value))
        if not isinstance(kind := value.get("kind"), str):
            raise BrokenFileError("an object has no `kind`", line)
        yield value, line
        if kind.endswith("List"):
            pending += reversed(_items_of(value, line))


def _items_of(value: Json, line: int | None) -> list[Json]:
    item_kind = value["kind"].removesuffix("List")
    if item_kind and item_kind.lower() not in _KINDS:
        return []
    items = value.get("items") or []
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BrokenFileError(f"the `items` of a {value['kind']} must be a list of objects", line)
    if item_kind:  # the API server leaves these two out of a typed list's items
        for item in items:
            item.setdefault("kind", item_kind)
            item.setdefault("apiVersion", value.get("apiVersion"))
    return items


def _add(contents: Contents, value: Json, line: int | None) -> None:
    kind = _kind_meant_by(value["kind"])
    if kind is None or _is_of_another_group(value.get("apiVersion"), kind):
        return
    try:
        key = _key_of(value, kind)
    except (msgspec.ValidationError, ValueError) as error:
        if isinstance(value.get("metadata"), dict) and value["metadata"].get("generateName"):
            return  # a template for `kubectl create`, which nothing can refer to
        raise BrokenFileError(f"{kind.struct.__name__}: {error}", line) from None
    is_misnamed = value.get("apiVersion") not in kind.api_versions or value["kind"] != key.kind
    advice = f"it needs `apiVersion: {kind.api_versions[0]}` and `kind: {key.kind}`"
    try:
        if is_misnamed and not issubclass(kind.struct, PolicyObject):
            raise ValueError(advice)
        item = _item_of(value, kind, key)
    except (msgspec.ValidationError, ValueError) as error:
        contents.skipped.add(key)
        contents.problems.append(at_line(line, f"{key}: {error}; this version of it is skipped"))
        return
    if is_misnamed:  # to skip a policy would leave its pods open
        contents.problems.append(at_line(line, f"{key}: {advice}; it is read as if it had them"))
    if contents.items.get(key, item) != item:
        contents.problems.append(at_line(line, f"{key} is defined twice; the later one is in force"))
    contents.items[key] = item


@lru_cache(maxsize=256)
def _kind_meant_by(text: str) -> _Kind | None:
    """Near misses count, so that `Servcie` is reported and not ignored as an unrelated kind."""
    if text.endswith("List"):
        return None
    matches = difflib.get_close_matches(
        unicodedata.normalize("NFKC", text[:64]).lower(), _KINDS, n=1, cutoff=0.8
    )
    return _KINDS[matches[0]] if matches else None


def _is_of_another_group(api_version: Any, kind: _Kind) -> bool:
    group = api_version.rpartition("/")[0] if isinstance(api_version, str) else ""
    if issubclass(kind.struct, PolicyObject) and group in _POLICY_GROUPS:
        return False
    return group not in ("", "core", kind.api_versions[0].rpartition("/")[0])


def _key_of(value: Json, kind: _Kind) -> ItemKey:
    metadata = convert(value, _Named).metadata
    if not metadata.name:
        raise ValueError("`metadata.name` is missing")
    namespace = (metadata.namespace or "default") if kind.namespaced else ""
    for part, text in (("name", metadata.name), ("namespace", namespace)):
        if text and not _VALID_NAME.fullmatch(text):
            raise ValueError(f"{text!r} is not a valid {part}: use a-z and 0-9, with - or . between them")
    return ItemKey(kind.struct.__name__, namespace, metadata.name)


def _item_of(value: Json, kind: _Kind, key: ItemKey) -> Item:
    metadata = value["metadata"] | {"namespace": key.namespace}
    if issubclass(kind.struct, PolicyObject) and not isinstance(metadata.get("annotations"), dict):
        metadata["annotations"] = None
    item = convert(value | {"metadata": metadata}, kind.struct)
    if not isinstance(item, Service) or item.spec.type == "ExternalName":
        return item
    if not (item.spec.cluster_ip or item.spec.cluster_ips):
        raise ValueError("it needs a `spec.clusterIP`, since no API server assigns one")
    selection = convert(value, _Selecting).spec
    return SelectingService(item, selection) if selection.selector else item
