"""Implements the commands that print one table: `dpctl services`, `pods`, `nodes` and `policies`."""

from pathlib import Path

import click

from control.dpctl.client import ask_agent
from control.dpctl.output import Record, Rows, output_option, print_records
from dataplane.addresses import with_port

_BACKENDS_SHOWN = 3

SERVICE_HEADER = ("NAMESPACE", "NAME", "TYPE", "ADDRESS", "BACKENDS")
POD_HEADER = ("NAMESPACE", "NAME", "ADDRESSES", "LINK", "PROGRAMMED")
NODE_HEADER = ("NAME", "ADDRESSES", "POD CIDR", "PATH", "LINK", "FILTERED", "PROBE", "ENCRYPTION")
POLICY_HEADER = ("NAMESPACE", "NAME", "INTERFACE", "PROGRAMMED", "POLICY", "RULE", "ACTION", "PORTS", "PEERS")


@click.command(short_help="List Service ports and their backends.")
@output_option
@click.pass_obj
def services(state_dir: Path, output: str) -> None:
    """List Service ports and their backends, as the kernel holds them.

    \b
    Example:
      dpctl services -o json | jq '.[] | select(.backends == [])'
    """
    print_records(ask_agent(state_dir, "services"), output, SERVICE_HEADER, service_rows)


def service_rows(service: Record) -> Rows:
    shown, hidden = service["backends"][:_BACKENDS_SHOWN], service["backends"][_BACKENDS_SHOWN:]
    backends = (",".join(map(_endpoint, shown)) or "none") + (f" + {len(hidden)} more" if hidden else "")
    address = f"{_endpoint(service)}/{service['protocol']}"
    yield service["namespace"], service["name"], service["type"], address, backends


def _endpoint(record: Record) -> str:
    return with_port(record["address"], record["port"])


@click.command(short_help="List this node's pods.")
@output_option
@click.pass_obj
def pods(state_dir: Path, output: str) -> None:
    """List this node's pods, and whether the kernel is set up for each.

    \b
    Example:
      dpctl pods
    """
    print_records(ask_agent(state_dir, "pods"), output, POD_HEADER, pod_rows)


def pod_rows(pod: Record) -> Rows:
    name = pod["name"] or pod["containerID"]
    yield pod["namespace"], name, pod["addresses"], pod["link"], pod["programmed"]


@click.command(short_help="List the nodes, and how each is reached.")
@output_option
@click.pass_obj
def nodes(state_dir: Path, output: str) -> None:
    """List the nodes, the kernel's route to each pod CIDR, what probes found, and the state of encryption.

    \b
    Example:
      dpctl nodes
    """
    print_records(ask_agent(state_dir, "nodes"), output, NODE_HEADER, node_rows)


def node_rows(node: Record) -> Rows:
    for route in node["routes"] or [{}]:
        yield (
            node["name"],
            node["addresses"],
            *map(route.get, ("podCIDR", "path", "link", "filtered", "probe")),
            node.get("encryption"),
        )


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
    found = [each for each in ask_agent(state_dir, "policies") if is_chosen(each, namespace, pod)]
    print_records(found, output, POLICY_HEADER, policy_rows)
    if (namespace or pod) and not found:
        click.echo("dpctl: no such pod runs on this node; `dpctl pods` lists those that do", err=True)


def is_chosen(record: Record, namespace: str | None, name: str | None = None) -> bool:
    names = (None, record["name"], f"{record['namespace']}/{record['name']}")
    return namespace in (None, record["namespace"]) and name in names


def policy_rows(interface: Record) -> Rows:
    owner = [interface[field] for field in ("namespace", "name", "interface", "programmed")]
    rules = interface["ingress"] + interface["egress"]
    if not rules:
        yield *owner, None, None, "allow", "any", "any"
    audited = (rule for rule in interface["auditedIngress"] + interface["auditedEgress"] if rule not in rules)
    for rule, mode in [*((each, "") for each in rules), *((each, " (audit)") for each in audited)]:
        ports = "any" if rule["ports"] is None else list(map(_ports, rule["ports"]))
        peers = "any" if rule["peers"] is None else "; ".join(rule["peers"])
        yield *owner, rule["policy"], rule["rule"], rule["action"] + mode, ports, peers


def _ports(ports: Record) -> str:
    protocol, first, last = ports["protocol"], ports["first"], ports["last"]
    if not first:
        return str(protocol)
    return f"{first}/{protocol}" if first == last else f"{first}-{last}/{protocol}"
