"""`dpctl flows`: choosing records."""

import json
import os
import shutil
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import click

from control.dpctl.client import stream_from_agent
from control.dpctl.output import Record, output_option
from dataplane.addresses import with_port
from dataplane.problems import printable

_SHOWN = 100
_ENDS = ("source", "destination", "backend")


class Filter(NamedTuple):
    """A record must meet all that are given, each at any of its ends."""

    pod: str | None
    namespace: str | None
    service: str | None
    verdict: str | None
    denied: bool = False

    def passes(self, line: str) -> bool:
        if not any(self):
            return True
        record = json.loads(line)
        ends = [record[end] for end in _ENDS if end in record]
        return (
            self.verdict in (None, record["verdict"])
            and (not self.denied or "audit" in record or record.get("dropReason") == "policy_denied")
            and (not self.namespace or any(end.get("namespace") == self.namespace for end in ends))
            and (not self.pod or any(_is_named(end, "pod", self.pod) for end in ends))
            and (not self.service or any(_is_named(end, "service", self.service) for end in ends))
        )


def _is_named(end: Record, kind: str, wanted: str) -> bool:
    return kind in end and wanted in (end[kind], f"{end['namespace']}/{end[kind]}")


@click.command(short_help="List this node's connections.")
@click.option("-f", "--follow", is_flag=True, help="Show records as they come, until Ctrl-C.")
@click.option("--active", is_flag=True, help="Show the connections that are open now.")
@click.option(
    "--last",
    type=click.IntRange(min=0),
    metavar="N",
    help=f"Only the last N that match. By default {_SHOWN}; all with --active; none with --follow.",
)
@click.option("--pod", metavar="[NAMESPACE/]NAME", help="From or to this pod.")
@click.option("-n", "--namespace", metavar="NAME", help="From or to this namespace.")
@click.option("--service", metavar="[NAMESPACE/]NAME", help="To this Service.")
@click.option("--verdict", type=click.Choice(["forwarded", "dropped", "rejected"]), help="With this verdict.")
@click.option("--denied", is_flag=True, help="Those that policy denied, or would have under audit.")
@output_option
@click.pass_obj
def flows(
    state_dir: Path, /, follow: bool, active: bool, last: int | None, output: str, **wanted: Any
) -> None:
    """List this node's connections: those that ended lately, or were dropped or refused.

    \b
    Examples:
      dpctl flows --verdict dropped
      dpctl flows --active --service shop/web
      dpctl flows --follow --pod cart-1 -o json | jq .destination
    """
    if follow and active:
        raise click.UsageError("--follow shows connections as they end, so it does not go with --active")
    if last is None and not active:
        last = 0 if follow else _SHOWN
    query = "follow-flows" if follow else "active-flows" if active else "flows"
    try:
        _show(stream_from_agent(state_dir, query), Filter(**wanted), last, output, follow, active)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more


def _show(
    lines: Iterator[str], wanted: Filter, last: int | None, output: str, follow: bool, active: bool
) -> None:
    past: Iterable[str] = filter(wanted.passes, takewhile(bool, lines))
    ordered = sorted(past) if active else past  # a line begins with its start
    chosen = deque(ordered, None if last is None else min(last, sys.maxsize))
    table = FlowTable(chosen, may_grow=follow) if output == "table" else None
    if table:
        print(table.header())
    for line in chosen:
        print(table.row(line) if table else line)
    sys.stdout.flush()
    if follow:
        for line in filter(wanted.passes, _without_losses(lines)):
            print(table.row(line) if table else line, flush=True)


def _without_losses(lines: Iterable[str]) -> Iterator[str]:
    for line in filter(None, lines):
        if '"lost":{' not in line:  # within a string, the quotes would be escaped
            yield line
            continue
        for cause, count in json.loads(line)["lost"].items():
            click.echo(f"dpctl: missed {count} records ({cause})", err=True)


_HEADER = ("TIME", "SOURCE", "DESTINATION", "BACKEND", "PROTO", "BYTES", "TOOK", "RESULT")
_USUAL_WIDTHS = (8, 24, 24, 24, 6, 5, 5, 28)
_NAMES = (1, 2, 3)
_RESULT = 7
_LEAST_IMPORTANT = (6, 3, 5)
_READABLE_NAME = 22
_SHORTEST_NAME = 12
_GAP = "  "


class FlowTable:
    """Only on a terminal are columns left out and names shortened."""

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
    """In the middle, since the end tells replicas and ports apart."""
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
        _size(record["sent"]["bytes"] + record["received"]["bytes"]),
        _duration((end - start).total_seconds()) if record["verdict"] == "forwarded" else "-",
        _result(record),
    )


def _result(record: Record) -> str:
    if "policy" in record or "audit" in record:
        name = record.get("policy", "").partition(" ")[2]  # without its kind
        return f"{'audit' if 'audit' in record else 'denied'}:{_narrow(name or '?')}"
    if "dropReason" in record:
        return f"{record['verdict']}:{record['dropReason']}"
    return str(record.get("endReason", "open"))


def _moment(text: str) -> datetime:
    return datetime.fromisoformat(text.replace("Z", "+00:00"))


def _name(end: Record) -> str:
    name = end.get("service") or end.get("pod")
    return _narrow(f"{end['namespace']}/{name}" if name else end.get("dns") or end["ip"])


def _narrow(text: str) -> str:
    """Each letter is one column wide."""
    return printable(text).encode("ascii", "backslashreplace").decode()


def _with_port(end: Record) -> str:
    return with_port(_name(end), end["port"]) if "port" in end else _name(end)


def _size(count: float) -> str:
    for unit in ("", "k", "M", "G", "T"):
        if count < 999.5:
            return f"{count:.3g}{unit}"
        count /= 1000
    return f"{count:.0f}P"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(0, seconds) * 1000:.0f}ms"
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f}{unit}"
    return f"{seconds:.3g}s"
