"""Whether a custom resource is installed."""

from typing import NamedTuple

import msgspec

from control.model.objects import Fields
from control.sources.api.connection import Connection, Query
from control.sources.resources import Resource

DEFINITIONS_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


class Definition(NamedTuple):
    """`served` holds API versions. A watch from `resource_version` sees whatever changes that."""

    served: frozenset[str]
    resource_version: str


class _Version(Fields, frozen=True):
    name: str
    served: bool = False


class _Spec(Fields, frozen=True):
    group: str
    versions: tuple[_Version, ...] = ()


class _Condition(Fields, frozen=True):
    type: str
    status: str


class _Status(Fields, frozen=True):
    conditions: tuple[_Condition, ...] | None = None


class _Item(Fields, frozen=True):
    spec: _Spec
    status: _Status = _Status()


class _ListMetadata(Fields, frozen=True):
    resource_version: str


class _List(Fields, frozen=True):
    metadata: _ListMetadata
    items: tuple[_Item, ...] | None = None


def query_for(resource: Resource) -> Query:
    return {"fieldSelector": f"metadata.name={resource.plural}.{resource.api_version.partition('/')[0]}"}


def look_up(connection: Connection, resource: Resource) -> Definition:
    found = msgspec.json.decode(connection.get(DEFINITIONS_PATH, query_for(resource)), type=_List)
    served = frozenset(
        f"{item.spec.group}/{version.name}"
        for item in found.items or ()
        if _Condition("Established", "True") in (item.status.conditions or ())
        for version in item.spec.versions
        if version.served
    )
    return Definition(served, found.metadata.resource_version)
