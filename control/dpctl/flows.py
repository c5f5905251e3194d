"""Implements `dpctl flows`, and the options and printing that the plugin's command shares."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import click
import msgspec

from control.dpctl.client import LocalAgent
from control.dpctl.flow_table import FlowTable
from control.dpctl.output import all_of, output_option, until_reader_leaves, warn
from control.dpctl.parameters import PORT, IpAddress, Name, Since
from control.flow_filter import FlowFilter, FlowQuery

_SHOWN, _SHOWN_SINCE = 100, 1000
_MOST_SHOWN = 10**9

flow_options = all_of(
    click.option("-f", "--follow", is_flag=True, help="Show records as they come, until Ctrl-C."),
    click.option("--active", is_flag=True, help="Show the connections that are open now."),
    click.option(
        "--last",
        type=click.IntRange(min=0),
        metavar="N",
        help=f"Only the last N that match. By default {_SHOWN}; {_SHOWN_SINCE:,} with --since; "
        "all with --active; none with --follow alone.",
    ),
    click.option("--since", type=Since(), help="With a packet since then: 15m, 2h or 2026-12-29T08:00:00Z."),
    click.option("--pod", type=Name(), metavar="[NAMESPACE/]NAME", help="From or to this pod."),
    click.option(
        "--workload",
        type=Name(),
        metavar="[NAMESPACE/][KIND/]NAME",
        help="From or to a pod of this workload.",
    ),
    click.option("--service", type=Name(), metavar="[NAMESPACE/]NAME", help="To this Service."),
    click.option("--ip", type=IpAddress(), help="From or to this address, before or after translation."),
    click.option("--port", type=PORT, metavar="PORT", help="From or to this port, a backend's included."),
    click.option(
        "--verdict", type=click.Choice(["forwarded", "dropped", "rejected"]), help="With this verdict."
    ),
    click.option("--denied", is_flag=True, help="Those that policy denied, or would have under audit."),
    click.option("--unanswered", is_flag=True, help="Those that were forwarded, and got no reply."),
    output_option,
)


@click.command(short_help="List this node's connections.")
@click.option("-n", "--namespace", type=Name(), help="From or to this namespace.")
@flow_options
@click.pass_obj
def flows(state_dir: Path, /, follow: bool, active: bool, output: str, **choices: Any) -> None:
    """List this node's connections: those that ended lately, or were dropped or refused.

    `kubectl dataplane flows` lists those of all nodes.

    \b
    Examples:
      dpctl flows --verdict dropped
      dpctl flows --workload shop/cart --since 10m --unanswered
      dpctl flows --active --service shop/web
      dpctl flows --follow --pod cart-1 -o json | jq .destination
    """
    query = query_of(follow, active, **choices)
    name = "follow-flows" if follow else "active-flows" if active else "flows"
    with until_reader_leaves():
        lines = LocalAgent(state_dir).lines(name, **msgspec.to_builtins(query))
        past = list(takewhile(bool, lines))
        warn_if_cut(query, len(past), choices["last"])
        print_flows(past, without_losses(lines) if follow else None, output)


def query_of(follow: bool, active: bool, last: int | None, since: float | None, **wanted: Any) -> FlowQuery:
    if follow and active:
        raise click.UsageError("--follow shows connections as they end, so it does not go with --active")
    if last is None and not active:
        last = _SHOWN_SINCE if since else 0 if follow else _SHOWN
    return FlowQuery(FlowFilter(**wanted), last and min(last, _MOST_SHOWN), since)


def warn_if_cut(query: FlowQuery, shown: int, asked_for: int | None) -> None:
    """Whoever gives --since expects all of that time."""
    if query.since and asked_for is None and shown == query.last:
        warn(f"these are the last {shown:,} records; --last shows more")


def print_flows(past: list[str], live: Iterable[str] | None, output: str) -> None:
    table = FlowTable(past, may_grow=live is not None) if output == "table" else None
    if table:
        print(table.header())
    for line in past:
        print(table.row(line) if table else line)
    sys.stdout.flush()
    for line in live or ():
        print(table.row(line) if table else line, flush=True)


def without_losses(lines: Iterable[str]) -> Iterator[str]:
    for line in filter(None, lines):
        if '"lost":{' not in line:  # within a string, the quotes would be escaped
            yield line
            continue
        for cause, count in json.loads(line)["lost"].items():
            warn(f"missed {count} records ({cause})")
