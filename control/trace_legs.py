"""The parts of a trace, as dpctl and an agent exchange them. A leg is a packet's way across one node."""

from enum import Enum
from typing import Annotated, Any

import msgspec

_Port = Annotated[int, msgspec.Meta(ge=0, le=65535)]
AddressAndPort = tuple[str, _Port]


class ArrivesFrom(Enum):
    """Where a packet comes into a node from."""

    POD = "pod"
    NODE = "node"
    NETWORK = "network"
    TUNNEL = "tunnel"
    WIREGUARD = "wireguard"


class Leg(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A packet that comes into `node`, after crossing `hops` others. `backend` fixes a Service's choice.

    `dns_name` is the name that the client is taken to have looked up for the destination.
    """

    node: str
    arrives_from: ArrivesFrom
    source: AddressAndPort
    destination: AddressAndPort
    protocol: str
    hops: int = 0
    backend: AddressAndPort | None = None
    dns_name: Annotated[str, msgspec.Meta(min_length=1)] | None = None


class Backend(msgspec.Struct, frozen=True):
    """A server that a connection may reach. `pod` is namespace/name."""

    address: str
    port: int
    pod: str | None
    node: str | None


class TraceStart(msgspec.Struct, frozen=True):
    """How a trace begins: a leg for each address of the destination, and one to the pod's DNS server.

    `backends` describes those addresses if the destination stands for several.
    """

    legs: list[Leg]
    backends: list[Backend]
    to_dns: Leg | None


class LegResult(msgspec.Struct, frozen=True):
    """What a node does with a packet: it gives a `verdict`, or the `next` leg.

    `backends` are those of a Service that was dialled here, with the chosen one first.
    """

    steps: list[dict[str, Any]]
    backends: list[Backend] = []
    warnings: list[str] = []
    verdict: str | None = None
    reason: str | None = None
    next: Leg | None = None
