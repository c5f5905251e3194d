"""`dpctl dns`."""

from pathlib import Path

import click

from control.dpctl.client import ask_agent
from control.dpctl.output import output_option, print_json, print_table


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
    found = ask_agent(state_dir, "dns-list")
    if output == "json":
        print_json(found)
        return
    print_table(
        [(e["name"], e["type"], e["rcode"], f"{e['expiresInSeconds']}s", e["answers"]) for e in found],
        ("NAME", "TYPE", "RCODE", "EXPIRES", "ANSWERS"),
    )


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
