"""Lists the policies in other CNIs' custom resources, which the agent does not enforce."""

from collections.abc import Iterator
from contextlib import closing
from http import HTTPStatus

import msgspec

from control.model.objects import Fields
from control.snapshot import ForeignPolicies
from control.sources.api.connection import ApiConnection
from control.sources.api.credentials import Credentials
from control.sources.api.errors import ApiError
from dataplane.errors import DataplaneError
from dataplane.problems import one_line

# By network: its API group, and its kinds.
KINDS = {
    "Cilium": ("cilium.io", ("CiliumNetworkPolicy", "CiliumClusterwideNetworkPolicy")),
    "Calico": ("crd.projectcalico.org", ("NetworkPolicy", "GlobalNetworkPolicy")),
    "Antrea": ("crd.antrea.io", ("NetworkPolicy", "ClusterNetworkPolicy")),
}
MOST_NAMED = 10

_READ_TIMEOUT = 5


class _Version(Fields, frozen=True):
    version: str


class _Group(Fields, frozen=True):
    versions: tuple[_Version, ...]


class _Metadata(Fields, frozen=True):
    name: str = ""
    namespace: str = ""
    remaining_item_count: int = 0


class _Item(Fields, frozen=True):
    metadata: _Metadata


class _List(_Item, frozen=True):
    items: tuple[_Item, ...] | None = None


def plural_of(kind: str) -> str:
    return f"{kind.lower().removesuffix('y')}ies"


def list_foreign_policies(credentials: Credentials) -> list[ForeignPolicies]:
    """Return an entry for each kind that has objects, or that the agent may not list."""
    try:
        with closing(ApiConnection(credentials.current(), _READ_TIMEOUT)) as connection:
            return [found for network in KINDS for found in _of_network(connection, network)]
    except (ApiError, msgspec.DecodeError) as error:
        raise DataplaneError(f"cannot ask the API server for other networks' policies: {error}") from None


def _of_network(connection: ApiConnection, network: str) -> Iterator[ForeignPolicies]:
    """List one CNI's policies.

    Its API group is looked up first, since the server answers 403, not 404, to a list of a missing kind that
    we have no right to.
    """
    group, kinds = KINDS[network]
    if (described := _get(connection, f"/apis/{group}")) is None:
        return
    versions = [each.version for each in msgspec.json.decode(described, type=_Group).versions]
    for kind in kinds:
        answers = (_get(connection, f"/apis/{group}/{version}/{plural_of(kind)}") for version in versions)
        try:
            listed = msgspec.json.decode(next(filter(None, answers), b'{"metadata": {}}'), type=_List)
        except ApiError as error:
            if error.code != HTTPStatus.FORBIDDEN:
                raise
            yield ForeignPolicies(network, kind, refusal=one_line(str(error)))
            continue
        if names := [
            f"{each.metadata.namespace}/{each.metadata.name}".lstrip("/") for each in listed.items or ()
        ]:
            yield ForeignPolicies(network, kind, names, listed.metadata.remaining_item_count)


def _get(connection: ApiConnection, path: str) -> bytes | None:
    try:
        return connection.get(path, {"limit": MOST_NAMED})
    except ApiError as error:
        if error.code != HTTPStatus.NOT_FOUND:
            raise
        return None
