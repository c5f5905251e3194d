"""Implements the plugin's `services`, `pods`, `nodes` and `policies`."""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import click
import msgspec

from control.dpctl import listings
from control.dpctl.output import Record, Rows, output_option, print_records, warn
from control.dpctl.plugin.agents import Agents
from control.dpctl.plugin.alike import nodes_text
from control.dpctl.plugin.target import Target, pass_target, target_options

_ANY_ADDRESS = {True: "::", False: "0.0.0.0"}


@click.command(short_help="List Service ports and their backends.")
@output_option
@target_options
@pass_target
def services(target: Target, output: str) -> None:
    """List Service ports and their backends, as the nodes' kernels hold them.

    A port that nodes hold differently has a row for each way. A node port is listed once, at the address
    0.0.0.0 or ::.

    \b
    Example:
      kubectl dataplane services -n shop
    """

    def at_any_address(service: Record) -> Record:
        return (
            service | {"address": _ANY_ADDRESS[":" in service["address"]]}
            if service["type"] == "NodePort"
            else service
        )

    with target.agents() as agents:
        found, asked = _distinct(agents, "services", at_any_address)
        chosen = [each for each in found if listings.is_chosen(each, target.namespace)]
        chosen.sort(
            key=lambda each: [each[name] or "" for name in ("namespace", "name", "type", "address", "port")]
        )
        print_records(
            chosen,
            output,
            (*listings.SERVICE_HEADER, "NODES"),
            lambda each: ((*row, nodes_text(each["nodes"], asked)) for row in listings.service_rows(each)),
        )


@click.command(short_help="List the nodes, and how each is reached.")
@output_option
@target_options
@pass_target
def nodes(target: Target, output: str) -> None:
    """List the nodes, how the others reach each pod CIDR, and what their probes found.

    \b
    Example:
      kubectl dataplane nodes
    """
    with target.agents() as agents:
        found, asked = _distinct(agents, "nodes", lambda node: node)
        seen_by_others = {each["name"] for each in found if each["nodes"] != [each["name"]]}
        shown = [
            each for each in found if each["nodes"] != [each["name"]] or each["name"] not in seen_by_others
        ]
        print_records(
            sorted(shown, key=lambda each: each["name"]),
            output,
            (*listings.NODE_HEADER, "FROM"),
            lambda node: (
                (*row, nodes_text(node["nodes"], set(asked) - {node["name"]}))
                for row in listings.node_rows(node)
            ),
        )


@click.command(short_help="List the pods of all nodes.")
@output_option
@target_options
@pass_target
def pods(target: Target, output: str) -> None:
    """List the pods that the agents network, and whether the kernel is set up for each.

    \b
    Example:
      kubectl dataplane pods -n shop
    """
    with target.agents() as agents:
        _print_by_node(
            _of_pods(agents, "pods", target.namespace), output, listings.POD_HEADER, listings.pod_rows
        )


@click.command(short_help="List the policy rules of pods.")
@click.option("--pod", metavar="[NAMESPACE/]NAME", help="Only this pod.")
@output_option
@target_options
@pass_target
def policies(target: Target, pod: str | None, output: str) -> None:
    """List the rules of each pod, in the order in which its node tries them.

    \b
    Example:
      kubectl dataplane policies --pod shop/web-1
    """
    with target.agents() as agents:
        found = _of_pods(agents, "policies", target.namespace, pod)
        _print_by_node(found, output, listings.POLICY_HEADER, listings.policy_rows)
        if (target.namespace or pod) and not found:
            warn("no such pod is on the nodes that answered; `kubectl dataplane pods` lists those that are")


def _distinct(
    agents: Agents, query: str, generalise: Callable[[Record], Record]
) -> tuple[list[Record], Collection[str]]:
    """Each distinct record of the nodes' lists, with the `nodes` that have it, and all that answered."""
    nodes_by_text: dict[bytes, list[str]] = defaultdict(list)
    lock = threading.Lock()

    def gather(node: str) -> None:  # as they come, since the lists are long and nearly the same
        listed = agents.everyone[node].ask(query, list[msgspec.Raw])
        with lock:
            for record in listed:
                nodes_by_text[bytes(record)].append(node)

    asked = agents.on(agents.nodes, gather)
    general: dict[bytes, set[str]] = defaultdict(set)
    for text, holders in nodes_by_text.items():
        general[msgspec.json.encode(generalise(msgspec.json.decode(text)))].update(holders)
    return [
        msgspec.json.decode(text) | {"nodes": sorted(holders)} for text, holders in general.items()
    ], asked


def _of_pods(agents: Agents, query: str, namespace: str | None, pod: str | None = None) -> list[Record]:
    answers = agents.each(lambda agent: agent.ask(query))
    found = (record | {"node": node} for node, records in answers.items() for record in records)
    chosen = (record for record in found if listings.is_chosen(record, namespace, pod))
    return sorted(chosen, key=lambda record: (record["namespace"] or "", record["name"] or ""))


def _print_by_node(
    records: list[Record], output: str, header: Sequence[str], rows_of: Callable[[Record], Rows]
) -> None:
    print_records(
        records, output, ("NODE", *header), lambda each: ((each["node"], *row) for row in rows_of(each))
    )
