"""`dpctl doctor`."""

import sys
from pathlib import Path

import click

from control.defaults import CNI_CONF_DIR
from control.dpctl.output import Record, output_option, print_json
from dataplane.errors import require_root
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
    from control.dpctl.doctor.context import admit
    from control.dpctl.doctor.run import CHECKS, examine

    if unknown := set(checks) - CHECKS.keys():
        raise click.BadParameter(f"{min(unknown)!r} is none of {', '.join(CHECKS)}", param_hint="--check")
    require_root("examine the node")
    patient = admit(state_dir, cni_conf_dir, peers)
    if patient.facts and patient.facts.desired and (unknown := set(peers) - patient.desired.peers.keys()):
        raise click.BadParameter(f"{min(unknown)!r} is no other node; see `dpctl nodes`", param_hint="--peer")
    # A silent agent is always a finding, since it leaves checks undone.
    chosen = {*(checks or CHECKS), *([] if patient.facts and patient.facts.desired else ["agent"])}
    report = examine(patient, [name for name in CHECKS if name in chosen])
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
