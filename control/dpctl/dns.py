"""`dpctl dns`."""

from pathlib import Path

import click

from control.dpctl.client import ask_agent
from control.dpctl.output import Record, Rows, output_option, print_json, print_records


@click.group()
def dns() -> None:
    """Show or empty this node's DNS cache.

    \b
    Example:
      dpctl dns list
    """


@dns.command("list")
@output_option
@click.pass_obj
def list_entries(state_dir: Path, output: str) -> None:
    """List the answers that the kernel serves now.

    \b
    Example:
      dpctl dns list -o json | jq '.[] | select(.rcode == "NXDOMAIN") | .name'
    """
    header = ("NAME", "TYPE", "RCODE", "EXPIRES", "ANSWERS")
    print_records(ask_agent(state_dir, "dns-list"), output, header, _rows)


def _rows(entry: Record) -> Rows:
    yield entry["name"], entry["type"], entry["rcode"], f"{entry['expiresInSeconds']}s", entry["answers"]


@dns.command()
@output_option
@click.pass_obj
def flush(state_dir: Path, output: str) -> None:
    """Forget every cached answer.

    \b
    Example:
      dpctl dns flush
    """
    done = ask_agent(state_dir, "dns-flush")
    if output == "json":
        print_json(done)
    else:
        click.echo(f"Flushed {done['flushed']} entries.")
