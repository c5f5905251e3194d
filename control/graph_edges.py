"""The service map's edges, as an agent stores them and gives them to dpctl."""

from typing import NamedTuple

import msgspec


class End(msgspec.Struct, frozen=True, omit_defaults=True):
    """One end of an edge. `other` is `outside` or `unknown` if there was no room to tell ends apart."""

    namespace: str | None = None
    workload: str | None = None
    service: str | None = None
    node: str | None = None
    dns: str | None = None
    ip: str | None = None
    other: str | None = None


OTHER_OUTSIDE, OTHER_UNKNOWN = End(other="outside"), End(other="unknown")


class Edge(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Who talked to whom, as one node saw it. The verdict may also be `audited`.

    The last four fields are for counting a connection once although several nodes saw it.
    """

    source: End
    destination: End
    verdict: str
    protocol: str | None = None
    port: int | None = None
    drop_reason: str | None = None
    policy: str | None = None
    direction: str | None = None
    """Whose rule would deny it, if it is audited: `egress` or `ingress`."""
    arrived: bool = False
    """It came from another node, which has counted it too, and no Service was dialled here."""
    left: bool = False
    """It went on to another node's pod."""
    left_as: str | None = None
    """The node whose address that pod saw, if the client was masqueraded."""
    node_port: tuple[str, int] | None = None
    """This node and the port of it that was dialled, if the client's own node has counted that."""


class Counts(NamedTuple):
    """An edge's sums, and when it last carried an answered connection and any, in seconds since 1970."""

    connections: int = 0
    unanswered: int = 0
    refused: int = 0
    bytes: int = 0
    retransmits: int = 0
    handshakes: int = 0
    handshake_microseconds: int = 0
    last_answered: int = 0
    last_seen: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts._make([*map(int.__add__, self[:-2], other), *map(max, self[-2:], other[-2:])])


class NodeGraph(msgspec.Struct, frozen=True):
    """One node's answer. `since` is when its sums begin, and `uncounted` how many connections they lack.

    Each edge is left as JSON, so that equal ones of different nodes are decoded only once.
    """

    node: str
    since: int
    edges: list[tuple[msgspec.Raw, Counts]]
    uncounted: int = 0
