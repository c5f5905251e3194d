"""Implements `dpctl trace`, and the arguments and printing that the plugin's command shares."""

import re
import sys
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NoReturn

import click

from control.dpctl.client import LocalAgent
from control.dpctl.output import Record, Rows, all_of, output_option, print_json, print_table
from control.dpctl.parameters import PORT
from control.dpctl.trace_paths import cause_of, trace_on
from dataplane.addresses import with_port
from dataplane.problems import printable

_FAMILIES = {"ipv4": 4, "ipv6": 6}
_LONGEST_NAME = 63 + 1 + 63 + 1 + 253
_PORT_NAME = re.compile(r"[-0-9]*[a-z][-a-z0-9]*")
_DNS_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
_BACKENDS_SHOWN = 20


def _parse_end(_context: click.Context, _parameter: click.Parameter, text: str) -> str:
    try:
        return str(ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        parts = text.split("/")
    is_name = 1 < len(parts) <= 3 and all(parts) and text.isprintable()
    is_dns_name = _DNS_NAME.fullmatch(text[:_LONGEST_NAME]) and not text.rpartition(".")[2].isdecimal()
    if len(text) > _LONGEST_NAME or not (is_name or is_dns_name):
        raise click.BadParameter(f"{text!r} is neither an IP address, a DNS name nor namespace/name")
    return text


def _parse_end_and_port(
    context: click.Context, parameter: click.Parameter, text: str
) -> tuple[str, int | str]:
    end, _, port = text.rpartition(":")
    is_number, is_name = port.isdecimal() and len(port) < 10, len(port) <= 63 and _PORT_NAME.fullmatch(port)
    if not end or not (is_number or is_name) or (":" in end and not end.endswith("]")):
        raise click.BadParameter(f"{text!r} needs a port, as in shop/web:80, shop/web:http or [fd00::50]:80")
    return _parse_end(context, parameter, end), PORT.convert(
        int(port), parameter, context
    ) if is_number else port


trace_arguments = all_of(
    click.argument("source", callback=_parse_end),
    click.argument("destination", metavar="DESTINATION:PORT", callback=_parse_end_and_port),
    click.option(
        "--protocol",
        type=click.Choice(["tcp", "udp", "sctp"], case_sensitive=False),
        help="The connection's protocol. By default, that of a named port, or else tcp.",
    ),
    click.option(
        "--family",
        type=click.Choice(list(_FAMILIES), case_sensitive=False),
        help="For ends that have both. By default, the destination's first.",
    ),
    click.option(
        "--source-port",
        type=PORT,
        metavar="PORT",
        help="On eBPF, it picks the backend for a client from elsewhere. By default, a random one.",
    ),
    output_option,
)


@click.command(short_help="Show what would happen to a new connection.")
@trace_arguments
@click.pass_obj
def trace(state_dir: Path, /, output: str, **arguments: Any) -> None:
    """Show what would happen to a new connection, at each backend that it may reach.

    Each end is an address, or namespace/name of a pod, Service or workload. The destination may also be a
    DNS name. Exits with 1 unless every backend would be reached.

    \b
    Examples:
      dpctl trace shop/cart-1 shop/web:80
      dpctl trace shop/deployment/cart web.shop.svc:http
      dpctl trace shop/cart-1 kube-system/kube-dns:53 --protocol udp
      dpctl trace 203.0.113.7 192.168.1.11:30080            # from outside to a node port
      dpctl trace shop/cart-1 '[2001:db8::1]:443' -o json | jq -r .verdict
    """
    print_trace(trace_on(LocalAgent(state_dir), **request_of(**arguments)), output)


def request_of(
    source: str,
    destination: tuple[str, int | str],
    protocol: str | None,
    family: str | None,
    source_port: int | None,
) -> Record:
    if "/" not in source and ":" not in source and not source.replace(".", "").isdecimal():
        raise click.BadParameter(
            f"{source!r} is neither an IP address nor namespace/name", param_hint="SOURCE"
        )
    return {
        "source": source,
        "destination": destination[0],
        "port": destination[1],
        "protocol": protocol and protocol.upper(),
        "family": _FAMILIES[family] if family else None,
        "source_port": source_port,
    }


def print_trace(found: Record, output: str) -> NoReturn:
    """Print a trace, and exit with its code."""
    if output == "json":
        print_json(found)
    else:
        _print_tables(found)
    sys.exit(0 if found["verdict"] == "forwarded" else 1)


def _print_tables(found: Record) -> None:
    click.echo(f"{found['protocol']} {found['source']} -> {found['destination']}\n")
    rows = [(step["node"], _decided_by(step), step["step"], step["text"]) for step in found["steps"]]
    print_table(rows, ("NODE", "ACCORDING TO", "STEP", "WHAT HAPPENS"))
    backends = sorted(found["backends"], key=lambda each: each["verdict"] == "forwarded")
    if len(backends) > 1:
        click.echo()
        print_table(_backend_rows(backends[:_BACKENDS_SHOWN]), ("BACKEND", "POD", "NODE", "VERDICT", "WHY"))
        if hidden := backends[_BACKENDS_SHOWN:]:
            click.echo(f"and {len(hidden)} more, which `-o json` lists")
    click.echo()
    for warning in found["warnings"]:
        click.echo(printable(f"Warning: {warning}"))
    detail = found["reason"]
    if found["verdict"] == "partial":
        detail += (
            f" at {sum(each['verdict'] != 'forwarded' for each in backends)} of {len(backends)} backends"
        )
    click.echo(f"Verdict: {found['verdict']}" + (f" ({detail})" if detail else ""))


def _backend_rows(backends: list[Record]) -> Rows:
    for each in backends:
        why = None if each["verdict"] == "forwarded" else cause_of(each["steps"])
        yield with_port(each["address"], each["port"]), each["pod"], each["node"], each["verdict"], why


def _decided_by(step: Record) -> str:
    return "computed" if step["computed"] else step["hook"] or "routes"
