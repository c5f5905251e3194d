"""Implements `dpctl dns`."""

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
    pods = {
        address: f"{pod['namespace']}/{pod['name']}"
        for pod in ask_agent(state_dir, "pods")
        for address in pod["addresses"]
        if pod["name"]
    }
    entries = [{**entry, "pod": pods.get(entry["client"])} for entry in ask_agent(state_dir, "dns-list")]
    print_records(entries, output, ("NAME", "TYPE", "RCODE", "EXPIRES", "ANSWERS", "FOR"), _rows)


def _rows(entry: Record) -> Rows:
    expires, audience = f"{entry['expiresInSeconds']}s", entry["pod"] or entry["client"] or "all"
    yield entry["name"], entry["type"], entry["rcode"], expires, entry["answers"], audience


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
