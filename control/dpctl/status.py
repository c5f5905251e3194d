"""Implements `dpctl status`."""

import sys
from pathlib import Path
from typing import Any

import click

from control.dpctl.client import ask_agent
from control.dpctl.output import Record, output_option, print_json, print_table
from dataplane.problems import some_of


@click.command()
@output_option
@click.pass_obj
def status(state_dir: Path, output: str) -> None:
    """Show the agent's state. Exits with 1 if it is not ready or has problems.

    \b
    Example:
      dpctl status -o json | jq -r .backend
    """
    found = ask_agent(state_dir, "status")
    if output == "json":
        print_json(found)
    else:
        print_table(status_rows(found))
    sys.exit(0 if is_healthy(found) else 1)


def is_healthy(found: Record) -> bool:
    return bool(found["ready"] and not found["problems"])


def status_rows(found: Record) -> list[tuple[str, Any]]:
    rows = [
        ("Node", found["node"]),
        ("Version", found["version"]),
        ("Ready", found["ready"] if found["synced"] else "no, the cluster's objects are not all read yet"),
        ("Backend", found["backend"]),
        ("Routing", found["routing"]),
        ("Policy", found["networkPolicy"]),
        ("Pod CIDRs", found["podCIDRs"]),
        ("Pod MTU", found["mtu"]),
        ("Uplinks", found["uplinks"]),
    ]
    rows += _encryption_rows(found.get("encryption") or {"mode": "off"})
    if found["fallbackReason"]:
        rows.append(("Fallback", found["fallbackReason"]))
    if xdp := found.get("xdp"):
        state = f"on for {', '.join(xdp['links'])}" if xdp["links"] else "off"
        rows.append(("XDP", f"{state} ({xdp['reason']})" if xdp["reason"] else state))
    rows += [("Slow path", reason) for reason in found["slowPath"]]
    if flows := found.get("flows"):
        rows.append(("Flows", f"{flows['live']} of {flows['capacity']}"))
    if memory := found.get("mapMemoryBytes"):
        rows.append(("Map memory", f"{memory / 2**20:.1f} MiB"))
    return rows + [("Problem", problem) for problem in found["problems"]]


def _encryption_rows(encryption: Record) -> list[tuple[str, Any]]:
    peers = ", ".join(f"{count} {state}" for state, count in encryption.get("peers", {}).items())
    rows = [("Encryption", encryption["mode"] + (f" (peers: {peers})" if peers else ""))]
    if ranges := encryption.get("podRanges"):
        rows.append(("Pod ranges", some_of(ranges)))
    return rows
