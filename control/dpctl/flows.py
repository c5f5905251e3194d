"""Implements `dpctl flows`, which filters and prints flow records."""

import json
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import click

from control.dpctl.client import stream_from_agent
from control.dpctl.flow_table import FlowTable
from control.dpctl.output import Record, output_option

_SHOWN = 100
_ENDS = ("source", "destination", "backend")


class Filter(NamedTuple):
    """The conditions that a record must all meet. A name may match its source, destination or backend."""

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
