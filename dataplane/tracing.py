"""The values with which `dpctl trace` asks the kernel what it would do with a new connection."""

import typing
from typing import Literal, NamedTuple

from dataplane.state import Endpoint, Protocol

HookName = Literal["from_pod", "to_pod", "from_uplink", "to_uplink", "to_loopback"]


class TraceRequest(NamedTuple):
    """A connection's first packet, at one hook of one link. `from_socket` says that the node sent it.

    If a Service is dialled, `backend` replaces the one that the datapath would choose. The destination counts
    as learned under `pattern`, which is one of the pod's.
    """

    hook: HookName
    ifindex: int
    source: Endpoint
    destination: Endpoint
    protocol: Protocol
    from_socket: bool = False
    backend: Endpoint | None = None
    pattern: str | None = None


class PolicyVerdict(NamedTuple):
    """`rule` is a rule's id, or 0 if none decides. A denial that `is_audited` drops nothing."""

    rule: int
    denies: bool
    is_audited: bool


class Plan(NamedTuple):
    """`verdict`, `reason`, `hop` and `place` are members of the enums in bpf/lib/layout.h.

    The source port may still change when the flow is opened. `policy_verdicts` are by direction, for
    the ends that are local pods.
    """

    verdict: str
    reason: str | None
    to_service: bool
    source: Endpoint
    destination: Endpoint
    hop: str
    place: str
    server_pod: int
    policy_verdicts: dict[str, PolicyVerdict]


class KernelTracer(typing.Protocol):
    """Runs the datapath's own decision on a packet that is never sent."""

    def prepare(self) -> None:
        """Do the seconds of work that the first `plan` would do. Any thread may call it."""

    def plan(self, request: TraceRequest) -> Plan:
        """What the datapath would do. One thread may ask at a time."""

    def candidates(self, request: TraceRequest) -> list[Endpoint]:
        """The backends among which the datapath chooses for this request."""
