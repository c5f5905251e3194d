"""Looks up whether a CustomResourceDefinition is installed, and which versions it serves."""

from typing import NamedTuple

import msgspec

from control.model.objects import Fields
from control.sources.api.connection import ApiConnection, Query
from control.sources.resources import Resource

CRD_PATH = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


class CrdState(NamedTuple):
    """The API versions that a CRD serves. A watch from `resource_version` sees any change to them."""

    served: frozenset[str]
    resource_version: str


class _CrdVersion(Fields, frozen=True):
    name: str
    served: bool = False


class _CrdSpec(Fields, frozen=True):
    group: str
    versions: tuple[_CrdVersion, ...] = ()


class _CrdCondition(Fields, frozen=True):
    type: str
    status: str


class _CrdStatus(Fields, frozen=True):
    conditions: tuple[_CrdCondition, ...] | None = None


class _Crd(Fields, frozen=True):
    spec: _CrdSpec
    status: _CrdStatus = _CrdStatus()


class _ListMetadata(Fields, frozen=True):
    resource_version: str


class _CrdList(Fields, frozen=True):
    metadata: _ListMetadata
    items: tuple[_Crd, ...] | None = None


def crd_query(resource: Resource) -> Query:
    return {"fieldSelector": f"metadata.name={resource.plural}.{resource.api_version.partition('/')[0]}"}


def look_up_crd(connection: ApiConnection, resource: Resource) -> CrdState:
    found = msgspec.json.decode(connection.get(CRD_PATH, crd_query(resource)), type=_CrdList)
    served = frozenset(
        f"{item.spec.group}/{version.name}"
        for item in found.items or ()
        if _CrdCondition("Established", "True") in (item.status.conditions or ())
        for version in item.spec.versions
        if version.served
    )
    return CrdState(served, found.metadata.resource_version)
