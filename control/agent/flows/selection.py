"""Picks the records that a query asks for, and formats no more of them than it must."""

import time
from collections.abc import Iterator
from itertools import islice

import msgspec

from control.agent.flows.formatter import Formatter
from control.agent.flows.log import RECORDS_AT_ONCE
from control.flow_filter import FlowFilter, FlowQuery
from dataplane.addresses import encode_address, parse_address
from dataplane.errors import DataplaneError
from dataplane.layout import packer
from dataplane.observation import PROTOCOLS_WITH_PORTS, RECORD

_PREVIEW = packer(
    "struct flow_record",
    *("ended", "source", "translated_source", "source_port", "translated_source_port", "protocol"),
    header=8,
)
_STEP = RECORDS_AT_ONCE * RECORD.size


class Selection:
    """A query of flow records, ready to be applied."""

    def __init__(self, formatter: Formatter, arguments: dict[str, object]) -> None:
        try:
            query = msgspec.convert(arguments, FlowQuery)
            clients = {(encode_address(parse_address(ip)), port) for ip, port in query.clients or ()}
        except ValueError as error:
            raise DataplaneError(f"cannot choose flows by that: {error}") from None
        self._formatter, self._query, self._clients = formatter, query, clients

    def past(self, raw: bytes) -> Iterator[bytes]:
        """Yield the chosen records as lines, oldest first, and then an empty line that marks the end."""
        raw = self._preselected(raw, self._query.since)
        starts = range(0, len(raw), _STEP)
        if self._query.last is None:
            yield from (self.matching(raw[start : start + _STEP]) for start in starts)
        else:
            newest_first = (
                line
                for start in reversed(starts)
                for line in reversed(self._lines(raw[start : start + _STEP]))
            )
            yield "".join(reversed(list(islice(newest_first, min(self._query.last, len(raw)))))).encode()
        yield b"\n"

    def matching(self, batch: bytes) -> bytes:
        return "".join(self._lines(batch)).encode()

    def _lines(self, batch: bytes) -> list[str]:
        lines = self._formatter.lines(batch)
        if self._query.wanted == FlowFilter():
            return lines
        return [line for line in lines if self._query.passes(msgspec.json.decode(line))]

    def _preselected(self, raw: bytes, since: float | None) -> bytes:
        """Apply the conditions that need no formatting."""
        if since is None and self._query.clients is None:
            return raw
        earliest = 0 if since is None else time.monotonic_ns() - int(since * 1e9)
        kept, clients, takes_all = [], self._clients, self._query.clients is None
        for index, (ended, source, seen_as, port, seen_port, protocol) in enumerate(
            _PREVIEW.iter_unpack(raw)
        ):
            if protocol not in PROTOCOLS_WITH_PORTS:
                port = seen_port = 0
            if ended >= earliest and (
                takes_all or (source, port) in clients or (seen_as, seen_port) in clients
            ):
                kept.append(raw[index * RECORD.size : (index + 1) * RECORD.size])
        return b"".join(kept)
