"""Assembles the command line. Heavy modules are imported only by the commands that need them."""

import sys
from pathlib import Path

import click

from control.defaults import STATE_DIR
from control.dpctl import dns, flows, lab, listings, maps, relay, status, trace, uninstall
from control.dpctl.capture.command import capture
from control.dpctl.doctor import commands
from control.dpctl.doctor.commands import doctor
from control.dpctl.graph.command import graph
from control.dpctl.output import error_text
from dataplane.errors import DataplaneError


@click.group(
    commands=[
        status.status,
        listings.services,
        listings.pods,
        listings.nodes,
        listings.policies,
        flows.flows,
        graph,
        trace.trace,
        capture,
        relay.relay,
        doctor,
        commands.dump,
        maps.map_group,
        dns.dns,
        uninstall.uninstall,
        lab.demo,
        lab.lab,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option(
    "--state-dir",
    type=click.Path(readable=False, path_type=Path),
    default=STATE_DIR,
    envvar="DATAPLANE_STATE_DIR",
    show_default=True,
    help="The agent's state folder.",
)
@click.version_option(package_name="dataplane-agent")
@click.pass_context
def dpctl(context: click.Context, state_dir: Path) -> None:
    """Inspect this node's dataplane-agent.

    Exits with 0 if all is well, 1 if it found a problem, and 2 on wrong usage.

    \b
    Examples:
      dpctl status
      dpctl services -o json
      eval "$(_DPCTL_COMPLETE=bash_source dpctl)"   # completion; also zsh_source, fish_source
    """
    context.obj = state_dir


def main() -> None:
    try:
        dpctl(prog_name="dpctl")
    except DataplaneError as error:
        sys.exit(error_text("dpctl", error))


if __name__ == "__main__":
    main()
