"""The commands that show what the agent has programmed."""

import sys
from pathlib import Path
from typing import Any

import click

from control.dpctl.client import ask_agent
from control.dpctl.output import output_option, print_json, print_table

_BACKENDS_SHOWN = 3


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
        print_table(_status_rows(found))
    sys.exit(0 if found["ready"] and not found["problems"] else 1)


def _status_rows(found: dict[str, Any]) -> list[tuple[str, Any]]:
    rows = [
        ("Node", found["node"]),
        ("Version", found["version"]),
        ("Ready", found["ready"] if found["synced"] else "no, the cluster's objects are not all read yet"),
        ("Backend", found["backend"]),
        ("Routing", found["routing"]),
        ("Policy", found.get("networkPolicy")),
        ("Pod CIDRs", found["podCIDRs"]),
        ("Pod MTU", found["mtu"]),
        ("Uplinks", found["uplinks"]),
    ]
    if found["fallbackReason"]:
        rows.append(("Fallback", found["fallbackReason"]))
    if xdp := found.get("xdp"):
        state = f"on for {', '.join(xdp['links'])}" if xdp["links"] else "off"
        rows.append(("XDP", f"{state} ({xdp['reason']})" if xdp["reason"] else state))
    if flows := found.get("flows"):
        rows.append(("Flows", f"{flows['live']} of {flows['capacity']}"))
    return rows + [("Problem", problem) for problem in found["problems"]]


@click.command()
@output_option
@click.pass_obj
def services(state_dir: Path, output: str) -> None:
    """List Service ports and their backends, as the kernel holds them.

    \b
    Example:
      dpctl services -o json | jq '.[] | select(.backends == [])'
    """
    found = ask_agent(state_dir, "services")
    if output == "json":
        print_json(found)
        return
    print_table(
        [
            (s["namespace"], s["name"], s["type"], f"{_endpoint(s)}/{s['protocol']}", _backends(s))
            for s in found
        ],
        ("NAMESPACE", "NAME", "TYPE", "ADDRESS", "BACKENDS"),
    )


def _endpoint(record: dict[str, Any]) -> str:
    address = record["address"]
    return f"[{address}]:{record['port']}" if ":" in address else f"{address}:{record['port']}"


def _backends(service: dict[str, Any]) -> str:
    shown, hidden = service["backends"][:_BACKENDS_SHOWN], service["backends"][_BACKENDS_SHOWN:]
    return (",".join(map(_endpoint, shown)) or "none") + (f" + {len(hidden)} more" if hidden else "")


@click.command()
@output_option
@click.pass_obj
def pods(state_dir: Path, output: str) -> None:
    """List this node's pods, and whether the kernel is set up for each.

    \b
    Example:
      dpctl pods
    """
    found = ask_agent(state_dir, "pods")
    if output == "json":
        print_json(found)
        return
    print_table(
        [
            (p["namespace"], p["name"] or p["containerID"], p["addresses"], p["link"], p["programmed"])
            for p in found
        ],
        ("NAMESPACE", "NAME", "ADDRESSES", "LINK", "PROGRAMMED"),
    )


@click.command()
@output_option
@click.pass_obj
def nodes(state_dir: Path, output: str) -> None:
    """List the nodes, and the kernel's route to each pod CIDR.

    \b
    Example:
      dpctl nodes
    """
    found = ask_agent(state_dir, "nodes")
    if output == "json":
        print_json(found)
        return
    print_table(
        [
            (node["name"], node["addresses"], route.get("podCIDR"), route.get("path"), route.get("link"))
            for node in found
            for route in node["routes"] or [{}]
        ],
        ("NAME", "ADDRESSES", "POD CIDR", "PATH", "LINK"),
    )
