"""Finds the Kubernetes objects in one file, and reports what is wrong with them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from control.model.objects import Fields, PolicyObject, Service
from control.sources.documents import (
    BrokenFileError,
    Document,
    at_line,
    json_documents,
    yaml_documents,
)
from control.sources.manifests.coercion import convert
from control.sources.manifests.kinds import (
    Endpoints,
    Item,
    ItemKey,
    Pod,
    SelectingService,
    SelectorSpec,
)
from control.sources.manifests.spelling import Keys, correct_keys, folded, keys_of, nearest
from control.sources.resources import RESOURCES
from dataplane.limits import Limits

Json = dict[str, Any]


class _Kind(NamedTuple):
    struct: type[Item]
    api_versions: tuple[str, ...]
    namespaced: bool = True


_VALID_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")
# A policy is accepted in any of these groups, which are easily mixed up and hold no other project's.
_POLICY_GROUPS = ("networking.k8s.io", "policy.networking.k8s.io", "k8s.cni.cncf.io")
_KINDS = {
    kind.struct.__name__.lower(): kind
    for kind in (
        *(_Kind(resource.kind, resource.api_versions, resource.namespaced) for resource in RESOURCES),
        _Kind(Pod, ("v1",)),  # in place of the model's, which has too little to make slices from
        _Kind(Endpoints, ("v1",)),
    )
}
_OBJECT_KEYS = Keys.flat(("apiVersion", "kind", "metadata", "items", "spec", "status"))
_METADATA_KEYS = {
    *("name", "generateName", "namespace", "uid", "resourceVersion", "generation", "selfLink", "clusterName"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
    *("labels", "annotations", "ownerReferences", "finalizers", "managedFields"),
}
# A group must be more alike than a kind: networking.gke.io and networking.k8s.aws have their own policies.
_LIKENESS_OF_KINDS, _LIKENESS_OF_GROUPS = 0.8, 0.9


class _Name(Fields, frozen=True):
    name: str = ""
    namespace: str = ""


class _Named(Fields, frozen=True):
    metadata: _Name = _Name()


class _Selecting(Fields, frozen=True):
    spec: SelectorSpec


@dataclass
class FileContents:
    """The items that one file defines, the keys of those that are bad, and its problems.

    `is_manifest` is false for an empty file, and for data with nothing of Kubernetes in it.
    """

    items: dict[ItemKey, Item] = field(default_factory=dict)
    skipped: set[ItemKey] = field(default_factory=set)
    problems: list[str] = field(default_factory=list)
    is_manifest: bool = False


def parse(name: str, data: bytes, limits: Limits) -> FileContents:
    """Parse one file. Raises BrokenFileError if it cannot tell which objects the file means."""
    contents = FileContents()
    only_comments = b"#" in data
    for document in json_documents(data) if name.lower().endswith(".json") else yaml_documents(data, limits):
        if document.value is not None:
            only_comments = False
            for value, line in _objects_in(document, contents.problems):
                contents.is_manifest = True
                _add(contents, value, line)
    contents.is_manifest |= only_comments
    return contents


def _objects_in(document: Document, problems: list[str]) -> Iterator[tuple[Json, int | None]]:
    """Yield each object with its line. A list is followed by its items."""
    if not isinstance(document.value, (dict, list)):
        raise BrokenFileError("expected an object, found plain text", document.line)
    pending = [each for each in _mappings_in(document.value) if _is_object(each)][::-1]
    while pending:
        value = pending.pop()
        line = document.lines.get(id(value))
        problems += (at_line(line, remark) for remark in correct_keys(value, _OBJECT_KEYS))
        if not isinstance(kind := value.get("kind"), str):
            raise BrokenFileError("an object has no `kind`", line)
        if (right := _list_meant_by(value)) is None:
            yield value, line
            continue
        if kind != right:
            problems.append(at_line(line, f"the kind {kind!r} is read as `{right}`"))
        yield {"kind": right}, line
        pending += reversed(_items_of(value, right, line))


def _mappings_in(value: Any) -> Iterator[Json]:
    """Yield the mappings in a value, also from arrays of arrays, as `jq --slurp` makes them."""
    pending = [value]
    while pending:
        if isinstance(each := pending.pop(), list):
            pending += reversed(each)
        elif isinstance(each, dict):
            yield each


def _field(value: Json, name: str) -> Any:
    """Return a field's value, however its key is spelled."""
    return next((value[key] for key in value if folded(key or "") == name), None)


def _is_object(value: Json) -> bool:
    return any(folded(key or "") in ("kind", "metadata") for key in value) or _holds_our_objects(value)


def _holds_our_objects(value: Json) -> bool:
    kinds = (_field(item, "kind") for item in _mappings_in(_field(value, "items")))
    return any(isinstance(kind, str) and _kind_meant_by(kind) for kind in kinds)


def _list_meant_by(value: Json) -> str | None:
    """Return the kind of list that the value is, if any. As for kubectl, objects in `items` make one."""
    name = folded(value["kind"])
    if name == "list":
        return "List"
    item_kind = _kind_meant_by(name.removesuffix("list")) if name.endswith("list") else None
    if item_kind is None and "items" in value and "spec" not in value:
        item_kind = _kind_meant_by(name[: -len("list")]) or _kind_meant_by(name)
    if item_kind and not _is_of_another_group(value.get("apiVersion"), item_kind):
        return f"{item_kind.struct.__name__}List"
    return "List" if "items" in value and not item_kind and _holds_our_objects(value) else None


def _items_of(value: Json, list_kind: str, line: int | None) -> list[Json]:
    items = value.get("items") or []
    is_misplaced = "items" not in value and any(isinstance(each, list) for each in value.values())
    if is_misplaced or not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise BrokenFileError(f"the `items` of a {list_kind} must be a list of objects", line)
    if item_kind := list_kind.removesuffix("List"):  # the API server leaves these two out of its items
        for item in items:
            for key, implied in (("kind", item_kind), ("apiVersion", value.get("apiVersion"))):
                if _field(item, key.lower()) is None:
                    item[key] = implied
    return items


def _add(contents: FileContents, value: Json, line: int | None) -> None:
    kind = _kind_meant_by(value["kind"])
    if kind is None or _is_of_another_group(value.get("apiVersion"), kind):
        return
    structs = (kind.struct, _Selecting) if kind.struct is Service else (kind.struct,)
    remarks = [remark for struct in structs for remark in correct_keys(value, keys_of(struct))]
    try:
        key = _key_of(value, kind)
    except (msgspec.ValidationError, ValueError) as error:
        if isinstance(value.get("metadata"), dict) and value["metadata"].get("generateName"):
            return  # a template for `kubectl create`, which nothing can refer to
        raise BrokenFileError(f"{kind.struct.__name__}: {error}", line) from None
    remarks += (f"the unknown key {name!r} is ignored" for name in _stray_keys(value, kind))
    contents.problems += (at_line(line, f"{key}: {remark}") for remark in dict.fromkeys(remarks))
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
    """Look a kind up. Near misses count, so that `Servcie` is reported and not ignored as unrelated."""
    match = None if folded(text).endswith("list") else nearest(text, _KINDS, _LIKENESS_OF_KINDS)
    return _KINDS[match] if match else None


def _is_of_another_group(api_version: Any, kind: _Kind) -> bool:
    return isinstance(api_version, str) and _is_another_group(folded(api_version).rpartition("/")[0], kind)


@lru_cache(maxsize=256)
def _is_another_group(group: str, kind: _Kind) -> bool:
    """Whether an API group is another project's: it has a dot, and is no mere misspelling of ours."""
    is_policy = issubclass(kind.struct, PolicyObject)
    ours = _POLICY_GROUPS if is_policy else (kind.api_versions[0].rpartition("/")[0],)
    return "." in group and not nearest(group, ours, _LIKENESS_OF_GROUPS)


def _stray_keys(value: Json, kind: _Kind) -> list[str]:
    """List the unknown keys that may be typing or indentation errors, which lose labels or rules."""
    stray = [f"metadata.{key}" for key in value["metadata"] if key not in _METADATA_KEYS]
    unknown = (str(key) for key in value if key not in _OBJECT_KEYS.inner)
    # Other kinds have more top-level keys than these, but none with an invisible character.
    return stray + [key for key in unknown if issubclass(kind.struct, PolicyObject) or not key.isprintable()]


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
