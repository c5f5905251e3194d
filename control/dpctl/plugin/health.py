"""Implements the plugin's `status`, `doctor` and `dump`."""

import io
import json
import sys
import tarfile
import threading
import time
from collections.abc import Iterator
from pathlib import PurePosixPath

import click

from control.dpctl.doctor.commands import doctor_options, dump_name, finding_lines
from control.dpctl.new_files import created
from control.dpctl.output import Record, cell_text, counted, output_option, print_json, print_table
from control.dpctl.plugin.alike import nodes_by_item, nodes_text
from control.dpctl.plugin.target import Target, pass_target, target_options
from control.dpctl.status import is_healthy, status_rows
from dataplane.errors import DataplaneError
from dataplane.problems import printable

_EXAMINATION_SECONDS = 180  # for which the doctor and the dump may work on a large node
_SENTENCES = ("Fallback", "Slow path", "Problem")  # the rows of a status that are too long for a column
_DUMP_FOLDER = "dataplane-dump"


@click.command(short_help="Show the state of every agent.")
@output_option
@target_options
@pass_target
def status(target: Target, output: str) -> None:
    """Show the state of every agent. Exits with 1 if one is not ready, has problems or does not answer.

    \b
    Example:
      kubectl dataplane status -o json | jq -r '.nodes[] | select(.ready | not) | .node'
    """
    with target.agents() as agents:
        found = agents.each(lambda agent: agent.ask("status"))
        if output == "json":
            print_json({"nodes": list(found.values()), "missingNodes": sorted(agents.missing)})
        elif found:
            _print_status(found, len(agents.nodes))
    sys.exit(0 if all(map(is_healthy, found.values())) else 1)


def _print_status(found: dict[str, Record], asked: int) -> None:
    rows = {
        node: [(label, cell_text(value)) for label, value in status_rows(each)[1:]]
        for node, each in found.items()
    }
    holders = nodes_by_item(rows)
    common = [row for row, nodes in holders.items() if len(nodes) == len(found) and row[0] not in _SENTENCES]
    ready = sum(each["ready"] for each in found.values())
    print_table([("Nodes", f"{ready} of {asked} ready"), *(row for row in common if row[0] != "Ready")])
    if labels := list(
        dict.fromkeys(row[0] for row in holders if row not in common and row[0] not in _SENTENCES)
    ):
        click.echo()
        print_table(
            ((node, *map(dict(own).get, labels)) for node, own in rows.items()),
            ("NODE", *map(str.upper, labels)),
        )
    if sentences := [
        (label, nodes_text(nodes, found), text)
        for (label, text), nodes in holders.items()
        if label in _SENTENCES
    ]:
        click.echo()
        print_table(sentences, ("KIND", "NODES", "WHAT"))


@click.command(short_help="Find the faults of all nodes.")
@doctor_options
@target_options
@pass_target
def doctor(target: Target, checks: tuple[str, ...], peers: tuple[str, ...], output: str) -> None:
    """Find each node's faults, and say how to mend them. Exits with 1 if there are any.

    It changes nothing, and has each node send a few ICMP echoes to others.

    \b
    Examples:
      kubectl dataplane doctor
      kubectl dataplane doctor --node worker-3 --check peers --peer worker-7
    """
    with target.agents() as agents:
        patience = max(target.timeout, _EXAMINATION_SECONDS)

        def examine(node: str) -> Record:
            others = [peer for peer in peers if peer != node]
            agents.everyone[node].ask("own-node")  # a silent agent need not be waited for as long
            return dict(agents.everyone[node].ask("doctor", timeout=patience, checks=checks, peers=others))

        reports = agents.on([node for node in agents.nodes if peers != (node,)], examine)
        if output == "json":
            print_json({"nodes": list(reports.values()), "missingNodes": sorted(agents.missing)})
        elif reports:
            click.echo("\n".join(map(printable, _report_lines(reports))))
    sys.exit(1 if any(report["findings"] for report in reports.values()) else 0)


def _report_lines(reports: dict[str, Record]) -> Iterator[str]:
    def alike(field: str) -> Iterator[tuple[Record, str]]:
        texts = {node: map(json.dumps, report[field]) for node, report in reports.items()}
        for text, nodes in nodes_by_item(texts).items():
            yield json.loads(text), nodes_text(nodes, reports)

    findings = list(alike("findings"))
    for finding, where in findings:
        yield from finding_lines(finding, f"On {where}: ")
    yield from (
        f"Not checked on {where}, as {each['reason']}: {each['check']}" for each, where in alike("skipped")
    )
    yield from (f"Note from {where}: {note}" for note, where in alike("notes"))
    yield f"{counted(len(findings), 'fault')} found on {counted(len(reports), 'node')}."


@click.command(short_help="Write one archive of all nodes for a bug report.")
@click.argument("file", required=False)
@output_option
@target_options
@pass_target
def dump(target: Target, file: str | None, output: str) -> None:
    """Write the network state of the nodes to FILE, a new .tar.gz with a folder for each.

    It holds addresses and the names of pods and Services, but no credentials. `-` is standard output.

    \b
    Example:
      kubectl dataplane dump --node worker-3 --node worker-7
    """
    name, lock = dump_name(file, output), threading.Lock()
    with target.agents() as agents:
        with created(name) as opened, tarfile.open(fileobj=opened, mode="w|gz") as archive:

            def add_node(node: str) -> Record:
                agents.everyone[node].ask("own-node")  # a silent agent need not be waited for as long
                chunks = agents.everyone[node].stream(
                    "dump", timeout=max(target.timeout, _EXAMINATION_SECONDS)
                )
                parts = _unpacked(b"".join(chunks))
                with lock:
                    for path, content in parts.items():
                        _add(archive, f"{node.replace('/', '_')}/{path}", content)
                return dict(json.loads(parts.get("unread.json", b"{}")))

            answers = agents.on(agents.nodes, add_node)
            _add(archive, "missing-nodes.json", json.dumps(agents.missing, indent=2).encode())
        unread = {
            f"{node}/{part}": reason for node, parts in answers.items() for part, reason in parts.items()
        }
        if output == "json":
            print_json({"file": name, "unread": unread, "missingNodes": sorted(agents.missing)})
            return
        if unread:
            click.echo(
                f"Could not read {counted(len(unread), 'part')}; each node's unread.json says why.", err=True
            )
        if name != "-":
            click.echo(printable(f"Wrote {name}"))


def _unpacked(packed: bytes) -> dict[str, bytes]:
    """The plain files of a node's archive, by paths that cannot lead out of its folder."""
    parts = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            for member in archive:
                path = PurePosixPath(member.name).parts[1:]
                if member.isfile() and ".." not in path and (content := archive.extractfile(member)):
                    parts["/".join(path)] = content.read()
    except (tarfile.TarError, EOFError) as error:
        raise DataplaneError(f"its archive is broken: {error}") from None
    return parts


def _add(archive: tarfile.TarFile, path: str, content: bytes) -> None:
    member = tarfile.TarInfo(f"{_DUMP_FOLDER}/{path}")
    member.size, member.mode, member.mtime = len(content), 0o600, int(time.time())
    archive.addfile(member, io.BytesIO(content))
