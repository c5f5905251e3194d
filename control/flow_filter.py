"""The conditions by which flow records are chosen. The agent applies them, and the plugin does once more."""

from typing import Annotated, Any

import msgspec

from control.workload_names import names_workload, without_kind

Record = dict[str, Any]

_ENDS = ("source", "destination", "backend")


class FlowFilter(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """Conditions that a record must all meet. A name may match its source, destination or backend.

    `client` and `server` are fields that those ends must have, as the ends of the service map's edges do.
    With `or_masqueraded`, a record whose source is a node need not have the names, which may be its client's.
    """

    pod: str | None = None
    namespace: str | None = None
    service: str | None = None
    workload: str | None = None
    ip: str | None = None
    port: int | None = None
    protocol: str | None = None
    direction: str | None = None
    verdict: str | None = None
    denied: bool = False
    unanswered: bool = False
    client: dict[str, str] = {}
    server: dict[str, str | int] = {}
    or_masqueraded: bool = False

    def passes(self, record: Record) -> bool:
        ends = [record[end] for end in _ENDS if end in record]
        return (
            self.verdict in (None, record["verdict"])
            and self.protocol in (None, record["protocol"])
            and self.direction in (None, record["direction"])
            and (not self.denied or is_denied(record))
            and (not self.unanswered or is_unanswered(record))
            and (not self.port or any(end.get("port") == self.port for end in ends))
            and (not self.ip or self.ip in (end["ip"] for end in _with_translated(record, ends)))
            and (not self.server or self._has_server(server_of(record)))
            and (self._has_names(ends) or (self.or_masqueraded and "node" in record["source"]))
        )

    def _has_names(self, ends: list[Record]) -> bool:
        return (
            (not self.namespace or any(end.get("namespace") == self.namespace for end in ends))
            and (not self.pod or any(_is_named(end, "pod", self.pod) for end in ends))
            and (not self.service or any(_is_named(end, "service", self.service) for end in ends))
            and (not self.workload or any(_is_of_workload(end, self.workload) for end in ends))
            and self.client.items() <= ends[0].items()
        )

    def _has_server(self, server: Record) -> bool:
        return self.server.items() <= server.items() and ("service" in server) == ("service" in self.server)


class FlowQuery(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """What an agent is asked for: the `last` records that match, of the last `since` seconds.

    With `clients`, only records that have one of those addresses and ports as their source, before or after
    its translation. A protocol without ports has port 0. A record that passes `also` need not pass `wanted`.
    """

    wanted: FlowFilter = FlowFilter()
    last: Annotated[int, msgspec.Meta(ge=0)] | None = None
    since: Annotated[float, msgspec.Meta(ge=0, le=1e10)] | None = None
    clients: list[tuple[str, int]] | None = None
    also: FlowFilter | None = None

    def passes(self, record: Record) -> bool:
        return self.wanted.passes(record) or bool(self.also and self.also.passes(record))


def is_denied(record: Record) -> bool:
    """Whether policy denied the connection or its first attempts, or would have under audit."""
    return "audit" in record or "deniedAtFirst" in record or record.get("dropReason") == "policy_denied"


def is_unanswered(record: Record) -> bool:
    return record["verdict"] == "forwarded" and record.get("answered") is False


def server_of(record: Record) -> Record:
    """The address that was dialled, overlaid with the backend that it led to."""
    return {**record["destination"], **record.get("backend", {})}


def _is_of_workload(end: Record, wanted: str) -> bool:
    workload = end.get("workload", "")
    # The first test is only quicker.
    return (
        bool(workload)
        and wanted.lower().endswith(workload.partition("/")[2])
        and names_workload(wanted, end["namespace"], workload)
    )


def _is_named(end: Record, kind: str, wanted: str) -> bool:
    if kind not in end or not wanted.endswith(end[kind]):
        return False
    names = end[kind], f"{end['namespace']}/{end[kind]}"
    return wanted in names or without_kind(wanted, kind) in names


def _with_translated(record: Record, ends: list[Record]) -> list[Record]:
    return [*ends, record["translatedSource"]] if "translatedSource" in record else ends
