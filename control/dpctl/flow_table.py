"""Lays flow records out as a table that fits the terminal."""

import json
import shutil
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from control.dpctl.output import Record, duration_text, size_text
from control.flow_filter import is_unanswered
from dataplane.addresses import with_port
from dataplane.problems import printable

_HEADER = ("TIME", "SOURCE", "DESTINATION", "BACKEND", "PROTO", "BYTES", "TOOK", "RTT", "RETX", "RESULT")
_USUAL_WIDTHS = (8, 24, 24, 24, 6, 5, 5, 6, 4, 28)
# These three are indexes of columns.
_NAMES = (1, 2, 3)
_RESULT = 9
_LEAST_IMPORTANT = (8, 7, 6, 3, 5)
_READABLE_NAME = 22
_SHORTEST_NAME = 12
_GAP = "  "


class FlowTable:
    """Formats records as rows. Only on a terminal are columns left out and names shortened.

    With `may_grow`, the columns leave room for rows that come later.
    """

    def __init__(self, lines: Iterable[str], *, may_grow: bool = False, width: int | None = None) -> None:
        rows = [_HEADER, *map(_cells, lines)]
        self._widths = {index: max(len(row[index]) for row in rows) for index in range(len(_HEADER))}
        if may_grow:
            self._widths = {index: max(now, _USUAL_WIDTHS[index]) for index, now in self._widths.items()}
        self._limit = width or (shutil.get_terminal_size().columns if sys.stdout.isatty() else None)
        if self._limit:
            self._fit(self._limit)

    def header(self) -> str:
        return self._join(_HEADER)

    def row(self, line: str) -> str:
        return self._join(_cells(line))

    def _fit(self, limit: int) -> None:
        if self._width(_READABLE_NAME) > limit:
            self._widths[_RESULT] = min(self._widths[_RESULT], _USUAL_WIDTHS[_RESULT])
        for index in _LEAST_IMPORTANT:
            if self._width(_READABLE_NAME) > limit:
                del self._widths[index]
        longest = max(self._widths.values())
        while longest > _SHORTEST_NAME and self._width(longest) > limit:
            longest -= 1
        self._widths = self._capped(longest)

    def _capped(self, longest_name: int) -> dict[int, int]:
        return {i: min(width, longest_name) if i in _NAMES else width for i, width in self._widths.items()}

    def _width(self, longest_name: int) -> int:
        return sum(self._capped(longest_name).values()) + len(_GAP) * (len(self._widths) - 1)

    def _join(self, cells: Sequence[str]) -> str:
        return _GAP.join(
            (
                _shorten(cells[index], width) if self._limit and index in (*_NAMES, _RESULT) else cells[index]
            ).ljust(width)
            for index, width in self._widths.items()
        ).rstrip()


def _shorten(text: str, width: int) -> str:
    """Cut out the middle of a text, since its end tells replicas and ports apart."""
    head = (width - 2) // 2
    return text if len(text) <= width else f"{text[:head]}..{text[head + 2 - width :]}"


def _cells(line: str) -> tuple[str, ...]:
    record = json.loads(line)
    start = _moment(record["start"])
    end = _moment(record["end"]) if "end" in record else datetime.now().astimezone()
    return (
        start.astimezone().strftime("%H:%M:%S"),
        _name(record["source"]),
        _with_port(record["destination"]),
        _name(record["backend"]) if "backend" in record else "-",
        record["protocol"],
        size_text(record["sent"]["bytes"] + record["received"]["bytes"]),
        duration_text((end - start).total_seconds()) if record["verdict"] == "forwarded" else "-",
        _handshake(record["handshakeSeconds"]) if "handshakeSeconds" in record else "-",
        str(record.get("retransmits", "-")),
        result_of(record),
    )


def result_of(record: Record) -> str:
    """What became of a connection, in a word or two."""
    if "policy" in record or "audit" in record:
        name = record.get("policy", "").partition(" ")[2]  # without its kind
        outcome = (
            "audit" if "audit" in record else "denied-at-first" if "deniedAtFirst" in record else "denied"
        )
        return f"{outcome}:{_narrow(name or '?')}"
    if "dropReason" in record:
        return f"{record['verdict']}:{record['dropReason']}"
    if is_unanswered(record):
        return "unanswered"
    if "refused" in record:
        return "refused"
    reason = str(record.get("endReason", "open"))
    # Silence is how an exchange of datagrams ends when all is well.
    reason = "answered" if reason == "timeout" and record["protocol"] != "TCP" else reason
    allowing = record.get("allowedBy", {}).get("policy", "").partition(" ")[2]
    return f"{reason} allowed:{_narrow(allowing)}" if allowing else reason


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _name(end: Record) -> str:
    name = end.get("service") or end.get("pod")
    return _narrow(f"{end['namespace']}/{name}" if name else end.get("dns") or end.get("node") or end["ip"])


def _narrow(text: str) -> str:
    """Escape all but ASCII, so that each character is one column wide."""
    return printable(text).encode("ascii", "backslashreplace").decode()


def _with_port(end: Record) -> str:
    return with_port(_name(end), end["port"]) if "port" in end else _name(end)


def _handshake(seconds: float) -> str:
    return f"{seconds * 1000:.2f}ms" if seconds < 0.01 else duration_text(seconds)
