"""Implements `dpctl trace`. The agent works the trace out, and this prints it."""

import sys
from ipaddress import ip_address
from pathlib import Path

import click

from control.dpctl.client import ask_agent
from control.dpctl.output import Record, output_option, print_json, print_table

_FAMILIES = {"ipv4": 4, "ipv6": 6}
_PORT = click.IntRange(1, 65535)
_LONGEST_NAME = 63 + 1 + 253


def _parse_end(_context: click.Context, _parameter: click.Parameter, text: str) -> str:
    try:
        return str(ip_address(text.removeprefix("[").removesuffix("]")))
    except ValueError:
        parts = text.split("/")
    if len(parts) != 2 or not all(parts) or not text.isprintable() or len(text) > _LONGEST_NAME:
        raise click.BadParameter(f"{text!r} is neither an IP address nor namespace/name")
    return text


def _parse_end_and_port(context: click.Context, parameter: click.Parameter, text: str) -> tuple[str, int]:
    end, _, port = text.rpartition(":")
    if not end or not (port.isdecimal() and len(port) < 10) or (":" in end and not end.endswith("]")):
        raise click.BadParameter(f"{text!r} needs a port, as in shop/web:80, 10.96.0.80:80 or [fd00::50]:80")
    return _parse_end(context, parameter, end), _PORT.convert(int(port), parameter, context)


@click.command(short_help="Show what would happen to a new connection.")
@click.argument("source", callback=_parse_end)
@click.argument("destination", metavar="DESTINATION:PORT", callback=_parse_end_and_port)
@click.option(
    "--protocol",
    type=click.Choice(["tcp", "udp", "sctp"], case_sensitive=False),
    default="tcp",
    show_default=True,
    help="The connection's protocol.",
)
@click.option(
    "--family",
    type=click.Choice(list(_FAMILIES), case_sensitive=False),
    help="For ends that have both. By default, the destination's first.",
)
@click.option(
    "--source-port",
    type=_PORT,
    metavar="PORT",
    help="On eBPF, it picks the backend for a client from elsewhere. By default, a random one.",
)
@output_option
@click.pass_obj
def trace(
    state_dir: Path,
    source: str,
    destination: tuple[str, int],
    protocol: str,
    family: str | None,
    source_port: int | None,
    output: str,
) -> None:
    """Show what would happen to a new connection, without sending anything.

    Each end is an address, or namespace/name of a pod or Service. Exits with 1 unless the connection
    would be forwarded.

    \b
    Examples:
      dpctl trace shop/cart-1 shop/web:80
      dpctl trace shop/cart-1 kube-system/kube-dns:53 --protocol udp
      dpctl trace 203.0.113.7 192.168.1.11:30080            # from outside to a node port
      dpctl trace shop/cart-1 '[2001:db8::1]:443' -o json | jq -r .verdict
    """
    request: Record = {
        "source": source,
        "destination": destination[0],
        "port": destination[1],
        "protocol": protocol.upper(),
        "family": _FAMILIES[family] if family else None,
        "source_port": source_port,
    }
    found = ask_agent(state_dir, "trace", **request)
    if output == "json":
        print_json(found)
    else:
        _print_steps(found)
    sys.exit(0 if found["verdict"] == "forwarded" else 1)


def _print_steps(found: Record) -> None:
    click.echo(f"{found['protocol']} {found['source']} -> {found['destination']}\n")
    rows = [(step["node"], _decided_by(step), step["step"], step["text"]) for step in found["steps"]]
    print_table(rows, ("NODE", "ACCORDING TO", "STEP", "WHAT HAPPENS"))
    click.echo(f"\nVerdict: {found['verdict']}" + (f" ({found['reason']})" if found["reason"] else ""))


def _decided_by(step: Record) -> str:
    return "computed" if step["computed"] else step["hook"] or "routes"
