"""`dpctl policies`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from control.dpctl.client import ask_agent
from control.dpctl.output import output_option, print_json, print_table

_HEADER = ("NAMESPACE", "NAME", "INTERFACE", "PROGRAMMED", "POLICY", "RULE", "ACTION", "PORTS", "PEERS")


@click.command()
@click.option("-n", "--namespace", help="Only the pods of this namespace.")
@click.option("--pod", metavar="[NAMESPACE/]NAME", help="Only this pod.")
@output_option
@click.pass_obj
def policies(state_dir: Path, namespace: str | None, pod: str | None, output: str) -> None:
    """List the rules of this node's pods, in the order in which they are tried.

    \b
    Examples:
      dpctl policies --pod shop/web-1
      dpctl policies -o json | jq '.[] | select(.ingress == []) | .name'
    """
    found = [
        each
        for each in ask_agent(state_dir, "policies")
        if namespace in (None, each["namespace"])
        and pod in (None, each["name"], f"{each['namespace']}/{each['name']}")
    ]
    if output == "json":
        print_json(found)
    else:
        print_table([row for each in found for row in _rows(each)], _HEADER)


def _rows(interface: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
    owner = [interface[field] for field in ("namespace", "name", "interface", "programmed")]
    rules = interface["ingress"] + interface["egress"]
    if not rules:
        yield *owner, None, None, "allow", "any", "any"
    for rule in rules:
        ports = "any" if rule["ports"] is None else list(map(_ports, rule["ports"]))
        peers = "any" if rule["peers"] is None else "; ".join(rule["peers"])
        yield *owner, rule["policy"], rule["rule"], rule["action"], ports, peers


def _ports(ports: dict[str, Any]) -> str:
    protocol, first, last = ports["protocol"], ports["first"], ports["last"]
    if not first:
        return str(protocol)
    return f"{first}/{protocol}" if first == last else f"{first}-{last}/{protocol}"
