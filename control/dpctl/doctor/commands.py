"""Implements `dpctl doctor` and `dpctl dump`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click

from control.defaults import CNI_CONF_DIR
from control.dpctl.new_files import created, default_name
from control.dpctl.output import Record, all_of, counted, output_option, print_json
from dataplane.errors import require_root
from dataplane.problems import printable

cni_conf_dir_option = click.option(
    "--cni-conf-dir",
    type=click.Path(file_okay=False, readable=False, path_type=Path),
    envvar="DATAPLANE_CNI_CONF_DIR",
    show_default=f"the running agent's, or {CNI_CONF_DIR}",
    help="The folder of CNI configurations.",
)

doctor_options = all_of(
    click.option("--check", "checks", multiple=True, metavar="NAME", help="Run only this check. Repeatable."),
    click.option("--peer", "peers", multiple=True, metavar="NODE", help="Probe only this node. Repeatable."),
    output_option,
)


@click.command()
@doctor_options
@cni_conf_dir_option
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
    report = examine(state_dir, checks, peers, cni_conf_dir)
    if output == "json":
        print_json(report)
    else:
        click.echo("\n".join(map(printable, _lines(report))))
    sys.exit(1 if report["findings"] else 0)


def examine(
    state_dir: Path, checks: Sequence[str], peers: Sequence[str], cni_conf_dir: Path | None = None
) -> Record:
    """Run the named checks, or all, and give their report. Raises BadParameter for an unknown name."""
    from control.dpctl.doctor.context import connect
    from control.dpctl.doctor.run import CHECKS, run_checks

    if unknown := set(checks) - CHECKS.keys():
        raise click.BadParameter(f"{min(unknown)!r} is none of {', '.join(CHECKS)}", param_hint="--check")
    require_root("examine the node")
    context = connect(state_dir, cni_conf_dir, tuple(peers))
    if (
        context.snapshot
        and context.snapshot.desired
        and (unknown := set(peers) - context.desired.peers.keys())
    ):
        raise click.BadParameter(f"{min(unknown)!r} is no other node; see `dpctl nodes`", param_hint="--peer")
    # An agent that does not answer is always a finding, since it leaves checks undone.
    chosen = {*(checks or CHECKS), *([] if context.snapshot and context.snapshot.desired else ["agent"])}
    return run_checks(context, [name for name in CHECKS if name in chosen])


def finding_lines(finding: Record, where: str = "") -> list[str]:
    lines = [f"[{finding['check']}] {where}{finding['problem']}", f"  Mend: {finding['remedy']}"]
    return [*lines, f"  Run:  {finding['command']}", ""] if finding["command"] else [*lines, ""]


def _lines(report: Record) -> list[str]:
    lines = [line for finding in report["findings"] for line in finding_lines(finding)]
    if skipped := report["skipped"]:
        lines.append(f"Not checked, as {skipped[0]['reason']}: {', '.join(s['check'] for s in skipped)}")
    lines += [f"Note: {note}" for note in report["notes"]]
    faults, passed = counted(len(report["findings"]), "fault"), counted(len(report["passed"]), "check")
    return [*lines, f"{faults} found. {passed} passed."]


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

    name = dump_name(file, output)
    require_root("examine the node")
    context = connect(state_dir, cni_conf_dir)
    with created(name) as opened:
        unread = write_archive(opened, context)
    if output == "json":
        print_json({"file": name, "unread": unread})
        return
    if unread:
        click.echo(printable(f"Could not read {', '.join(unread)}; unread.json says why."), err=True)
    if name != "-":
        click.echo(printable(f"Wrote {name}"))


def dump_name(file: str | None, output: str) -> str:
    if file == "-" and (sys.stdout.isatty() or output == "json"):
        raise click.UsageError("`-` writes the archive to standard output: redirect that, and leave out -o")
    return file or default_name("dataplane-dump", ".tar.gz")
