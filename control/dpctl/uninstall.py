"""Implements `dpctl uninstall`. The work is done in `installation`."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from control.defaults import BPFFS_DIR, CNI_BIN_DIR, CNI_CONF_DIR
from control.dpctl.output import output_option, print_json, print_table


def _folder(flag: str, **more: Any) -> Callable[[Any], Any]:
    variable = "DATAPLANE_" + flag.removeprefix("--").replace("-", "_").upper()
    kind = click.Path(file_okay=False, readable=False, path_type=Path)
    return click.option(flag, type=kind, help="As given to the agent.", **{"envvar": variable, **more})


@click.command()
@_folder("--state-dir", envvar=None, show_default="dpctl's own")
@_folder("--bpffs-dir", show_default=f"the last agent's, or {BPFFS_DIR}")
@_folder("--cni-conf-dir", default=CNI_CONF_DIR, show_default=True)
@_folder("--cni-bin-dir", default=CNI_BIN_DIR, show_default=True)
@click.option("--dry-run", is_flag=True, help="List what would go, and change nothing.")
@click.option("--force", is_flag=True, help="Go on although an agent runs, or pods lose their network.")
@output_option
@click.pass_obj
def uninstall(
    usual_state_dir: Path,
    state_dir: Path | None,
    bpffs_dir: Path | None,
    cni_conf_dir: Path,
    cni_bin_dir: Path,
    dry_run: bool,
    force: bool,
    output: str,
) -> None:
    """Remove all that the agent made on this node. IP forwarding stays on.

    Drain the node and stop the agent first.

    \b
    Example:
      dpctl uninstall --dry-run
    """
    from control.dpctl.installation import Folders, remove_installation

    folders = Folders(state_dir or usual_state_dir, bpffs_dir, cni_conf_dir, cni_bin_dir)
    report = remove_installation(folders, dry_run=dry_run, force=force)
    if output == "json":
        items = [item._asdict() for item in report.items]
        print_json({"dryRun": dry_run, "obstacles": report.obstacles, "items": items})
    else:
        rows = [(item.kind, item.name, item.error or _result(item.kind, dry_run)) for item in report.items]
        print_table(rows, ("KIND", "NAME", "RESULT")) if rows else click.echo("Nothing is left to remove.")
        for obstacle in report.obstacles:
            click.echo(f"dpctl: warning: {obstacle}", err=True)
    sys.exit(1 if any(item.error for item in report.items) else 0)


def _result(kind: str, dry_run: bool) -> str:
    verb = "restore" if kind == "sysctl" else "remove"
    return f"would {verb}" if dry_run else f"{verb}d"
