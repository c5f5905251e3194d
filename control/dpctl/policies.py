"""`dpctl policies`."""

from pathlib import Path

import click

from control.dpctl.client import ask_agent
from control.dpctl.output import Record, Rows, output_option, print_records

_HEADER = ("NAMESPACE", "NAME", "INTERFACE", "PROGRAMMED", "POLICY", "RULE", "ACTION", "PORTS", "PEERS")


@click.command(short_help="List the policy rules of this node's pods.")
@click.option("-n", "--namespace", metavar="NAME", help="Only the pods of this namespace.")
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
    print_records(found, output, _HEADER, _rows)
    if (namespace or pod) and not found:
        click.echo("dpctl: no such pod runs on this node; `dpctl pods` lists those that do", err=True)


def _rows(interface: Record) -> Rows:
    owner = [interface[field] for field in ("namespace", "name", "interface", "programmed")]
    rules = interface["ingress"] + interface["egress"]
    if not rules:
        yield *owner, None, None, "allow", "any", "any"
    for rule in rules:
        ports = "any" if rule["ports"] is None else list(map(_ports, rule["ports"]))
        peers = "any" if rule["peers"] is None else "; ".join(rule["peers"])
        yield *owner, rule["policy"], rule["rule"], rule["action"], ports, peers


def _ports(ports: Record) -> str:
    protocol, first, last = ports["protocol"], ports["first"], ports["last"]
    if not first:
        return str(protocol)
    return f"{first}/{protocol}" if first == last else f"{first}-{last}/{protocol}"
