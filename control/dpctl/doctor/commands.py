"""Implements `dpctl doctor` and `dpctl dump`."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import click

from control.defaults import CNI_CONF_DIR
from control.dpctl.output import Record, output_option, print_json
from dataplane.errors import DataplaneError, require_root
from dataplane.problems import printable

cni_conf_dir_option = click.option(
    "--cni-conf-dir",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    envvar="DATAPLANE_CNI_CONF_DIR",
    show_default=f"the running agent's, or {CNI_CONF_DIR}",
    help="The folder of CNI configurations.",
)


@click.command()
@click.option("--check", "checks", multiple=True, metavar="NAME", help="Run only this check. Repeatable.")
@click.option("--peer", "peers", multiple=True, metavar="NODE", help="Probe only this node. Repeatable.")
@cni_conf_dir_option
@output_option
@click.pass_obj
def doctor(
    state_dir: Path, checks: tuple[str, ...], peers: tuple[str, ...], cni_conf_dir: Path | None, output: str
) -> None:
    """Find this node's faults, and say how to mend each. Exits with 1 if there are any.

    It changes nothing, and sends a few ICMP echoes to other nodes.

    \b
    Examples:
      dpctl doctor
      dpctl doctor --check peers --peer worker-7
      dpctl doctor -o json | jq -r '.findings[].problem'
    """
    from control.dpctl.doctor.context import connect
    from control.dpctl.doctor.run import CHECKS, run_checks

    if unknown := set(checks) - CHECKS.keys():
        raise click.BadParameter(f"{min(unknown)!r} is none of {', '.join(CHECKS)}", param_hint="--check")
    require_root("examine the node")
    context = connect(state_dir, cni_conf_dir, peers)
    if (
        context.snapshot
        and context.snapshot.desired
        and (unknown := set(peers) - context.desired.peers.keys())
    ):
        raise click.BadParameter(f"{min(unknown)!r} is no other node; see `dpctl nodes`", param_hint="--peer")
    # An agent that does not answer is always a finding, since it leaves checks undone.
    chosen = {*(checks or CHECKS), *([] if context.snapshot and context.snapshot.desired else ["agent"])}
    report = run_checks(context, [name for name in CHECKS if name in chosen])
    if output == "json":
        print_json(report)
    else:
        click.echo("\n".join(map(printable, _lines(report))))
    sys.exit(1 if report["findings"] else 0)


def _lines(report: Record) -> list[str]:
    lines = []
    for finding in report["findings"]:
        lines += [f"[{finding['check']}] {finding['problem']}", f"  Mend: {finding['remedy']}"]
        lines += [f"  Run:  {finding['command']}", ""] if finding["command"] else [""]
    if skipped := report["skipped"]:
        lines.append(f"Not checked, as {skipped[0]['reason']}: {', '.join(s['check'] for s in skipped)}")
    lines += [f"Note: {note}" for note in report["notes"]]
    faults, passed = _counted(len(report["findings"]), "fault"), _counted(len(report["passed"]), "check")
    return [*lines, f"{faults} found. {passed} passed."]


def _counted(number: int, noun: str) -> str:
    return f"{number or 'No'} {noun}{'' if number == 1 else 's'}"


@click.command(short_help="Write one archive for a bug report.")
@click.argument("file", required=False)
@cni_conf_dir_option
@output_option
@click.pass_obj
def dump(state_dir: Path, file: str | None, cni_conf_dir: Path | None, output: str) -> None:
    """Write this node's network state to FILE, a new .tar.gz, for a bug report.

    It holds addresses and the names of pods and Services, but no credentials. `-` is standard output.

    \b
    Examples:
      dpctl dump
      kubectl -n kube-system exec AGENT_POD -- dpctl dump - > node.tar.gz
    """
    from control.dpctl.doctor.archive import write_archive
    from control.dpctl.doctor.context import connect

    if file == "-" and (sys.stdout.isatty() or output == "json"):
        raise click.UsageError("`-` writes the archive to standard output: redirect that, and leave out -o")
    require_root("examine the node")
    context = connect(state_dir, cni_conf_dir)
    name = file or _default_name()
    try:
        with _created(name) as opened:
            unread = write_archive(opened, context)
    except FileExistsError:
        raise DataplaneError(f"{name} exists already: name another file") from None
    except OSError as error:
        raise DataplaneError(f"cannot write {name}: {error.strerror}") from None
    if output == "json":
        print_json({"file": name, "unread": unread})
        return
    if unread:
        click.echo(printable(f"Could not read {', '.join(unread)}; unread.json says why."), err=True)
    if name != "-":
        click.echo(printable(f"Wrote {name}"))


def _default_name() -> str:
    """A name in the current folder, or in the temporary one if that is read-only, as in the agent's pod."""
    name = time.strftime("dataplane-dump-%Y%m%dT%H%M%SZ.tar.gz", time.gmtime())
    return name if os.access(".", os.W_OK) else str(Path(tempfile.gettempdir(), name))


@contextmanager
def _created(name: str) -> Iterator[BinaryIO]:
    """Open a new file, never over another or through a symbolic link, and remove it if writing fails."""
    if name == "-":
        yield sys.stdout.buffer
        return
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "wb") as opened:
            yield opened
    except BaseException:
        Path(name).unlink()
        raise
