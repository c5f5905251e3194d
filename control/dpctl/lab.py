"""Implements `dpctl demo` and `dpctl lab`. They import the lab lazily, so that other commands start fast."""

import os
import shlex
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import click
from click.core import ParameterSource

from control.dpctl.output import warn
from control.dpctl.ui.command import serve_ui, ui_port_option


def _require_lab_machine() -> None:
    from control.lab import machine
    from dataplane.ebpf.load.compilation import find_bcc_python

    machine.require_namespaces()
    find_bcc_python()


@click.command()
def demo() -> None:
    """Watch a three-node cluster carry real traffic.

    The cluster is made of network namespaces, has no link to this machine's network, and is gone
    when the demo ends.

    \b
    Example:
      sudo dpctl demo
    """
    from control.lab import sandbox

    _require_lab_machine()
    sys.exit(sandbox.run([sys.executable, "-m", "control.lab.demo"]))


@click.group()
@click.option(
    "--dir",
    "directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="/var/lib/dataplane-lab",
    envvar="DATAPLANE_LAB_DIR",
    show_default=True,
    show_envvar=True,
    help="Where the lab keeps its manifests and its record.",
)
@click.pass_context
def lab(context: click.Context, directory: Path) -> None:
    """Explore a three-node cluster of network namespaces.

    \b
    Example:
      sudo dpctl lab up
      sudo dpctl lab exec client -- curl -s 10.96.0.80
      sudo dpctl lab down
    """
    context.obj = directory


@lab.command(context_settings={"ignore_unknown_options": True})
@click.argument("agent_flags", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def up(context: click.Context, agent_flags: tuple[str, ...]) -> None:
    """Start the cluster, with a few pods, a Service and web servers. Every agent gets the AGENT_FLAGS.

    \b
    Examples:
      sudo dpctl lab up
      sudo dpctl lab up --backend netlink --routing vxlan
    """
    from control.agent.startup.options import parse_options
    from control.lab.background import BackgroundLab
    from control.lab.example import CLUSTER_IPS, SERVER_PORT

    try:
        parse_options(agent_flags)
    except click.UsageError as error:
        raise click.UsageError(f"{error.format_message()} See `dataplane-agent --help`.") from None
    _require_lab_machine()
    background = BackgroundLab(context.obj)
    hosts = background.start(agent_flags)
    command = "dpctl lab"
    if context.parent and context.parent.get_parameter_source("directory") is not ParameterSource.DEFAULT:
        command += f" --dir {shlex.quote(str(background.directory))}"
    click.echo("The lab is up. Its hosts:\n")
    for name, host in hosts.items():
        click.echo(f"  {name:<8} {', '.join(host.addresses)}")
    click.echo(
        f"\nThe pods and `outside` serve HTTP on port {SERVER_PORT}."
        f" Service `web` is at {' and '.join(CLUSTER_IPS.values())}.\n"
        f"The agents follow the manifests in {background.manifests_dir}: edit them, or add your own.\n\n"
        f"  {command} exec client -- curl -s {CLUSTER_IPS[4]}\n"
        f"  {command} exec n1 -- dpctl services\n"
        f"  {command} exec outside -- kubectl-dataplane flows\n"
        f"  {command} ui\n"
        f"  {command} down"
    )


@lab.command("exec")
@click.argument("host")
@click.argument("command", nargs=-1, required=True)
@click.pass_obj
def execute(directory: Path, host: str, command: tuple[str, ...]) -> None:
    """Run COMMAND on HOST: a node, a pod or `outside`.

    \b
    Examples:
      sudo dpctl lab exec n1 -- dpctl status
      sudo dpctl lab exec client -- curl -s 10.96.0.80
      sudo dpctl lab exec web-1 -- bash
    """
    from control.lab import machine
    from control.lab.background import BackgroundLab

    machine.require_namespaces()
    command_line = BackgroundLab(directory).command_in(host, command)
    os.execvp(command_line[0], command_line)


@lab.command(short_help="Show the service map of a small shop in a browser.")
@ui_port_option
@click.pass_obj
def ui(directory: Path, port: int) -> None:
    """Add a small shop with live traffic to the lab, and serve its service map until Ctrl-C.

    If no lab is up, it starts one and ends it again.

    \b
    Example:
      sudo dpctl lab ui
    """
    from control.dpctl.plugin.local import local_agents
    from control.dpctl.plugin.target import TIMEOUT_SECONDS
    from control.lab.background import BackgroundLab

    _require_lab_machine()
    background = BackgroundLab(directory)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that a lab of its own does not stay behind
        signal.signal(number, signal.default_int_handler)
    with ExitStack() as stack:
        if not background.is_up:
            warn("starting a lab")
            background.start(())
            stack.callback(background.stop)
        stack.enter_context(background.running_shop())
        agents = local_agents(background.state_dirs(), TIMEOUT_SECONDS)
        serve_ui(lambda: agents, (), port, None)


@lab.command()
@click.pass_obj
def down(directory: Path) -> None:
    """End the cluster and all that runs in it, and delete its manifests.

    \b
    Example:
      sudo dpctl lab down
    """
    from control.lab import machine
    from control.lab.background import BackgroundLab

    machine.require_root()
    click.echo("The lab is gone." if BackgroundLab(directory).stop() else "No lab is up.")
