"""Classifies conntrack's entries by their two ends. A busy node has many connections between few ends."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

from dataplane.address_kinds import CLIENT_AT, NODE, POD, AddressKinds
from dataplane.addresses import NO_ADDRESS, PREFIX_BY_SIZE
from dataplane.edge_table import Fields
from dataplane.kernel.netfilter.conntrack import DESTINATION_NAT
from dataplane.state import Frontend, FrontendKey

PackedFrontend = tuple[bytes, int, int]  # address, port, protocol
SumKey = tuple[PackedFrontend | None, int, int]  # frontend, protocol, client


class Ends(NamedTuple):
    """What the connections from one client to one server share. The addresses are as a record has them."""

    source: bytes
    destination: bytes
    server: bytes
    seen_as: bytes
    backend: bytes
    backend_port: int
    client: int
    is_nodes_own: bool
    sum_key: SumKey
    edge_key: Fields


class KnownFrontends:
    """The frontends, by which we tell our translations from others': an end event lacks the flow's labels.

    Flows outlive their Service, so the last ones that were removed still count.
    """

    def __init__(self, most_removed: int) -> None:
        self._most_removed = most_removed
        self._present: set[PackedFrontend] = set()
        self._removed: OrderedDict[PackedFrontend, None] = OrderedDict()

    def update(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        for key, frontend in changes.items():
            dialled = key.address.packed, key.port, key.protocol.value
            if frontend:
                self._present.add(dialled)
            elif dialled in self._present:
                self._removed[dialled] = None
                self._present.remove(dialled)
        while len(self._removed) > self._most_removed:
            self._removed.popitem(last=False)

    def __contains__(self, dialled: PackedFrontend) -> bool:
        return dialled in self._present or dialled in self._removed


def classify(
    address_kinds: AddressKinds,
    frontends: KnownFrontends,
    addresses: tuple[bytes, ...],
    destination_port: int,
    server_port: int,
    protocol: int,
    nat_status: int,
) -> Ends | None:
    """Returns the ends of an entry with these four addresses, or None if its flow is not reported."""
    source, destination, server, _ = addresses
    kind, dialled = address_kinds[source], (destination, destination_port, protocol)
    frontend = dialled if nat_status & DESTINATION_NAT and dialled in frontends else None
    # Port 0 is how the node's own datagram is refused, which has a record already.
    if not (server_port if frontend else POD in (kind, address_kinds[server])):
        return None
    source, destination, server, seen_as = map(PREFIX_BY_SIZE[len(source)].__add__, addresses)
    backend, backend_port = (server, server_port) if frontend else (NO_ADDRESS, 0)
    client = CLIENT_AT[kind]
    return Ends(
        source, destination, server, seen_as, backend, backend_port, client, kind == NODE,
        (frontend, protocol, client),
        (
            source, destination, backend, destination_port, backend_port, protocol, client,
            0, 0, 0, seen_as != source,
        ),
    )  # fmt: skip
