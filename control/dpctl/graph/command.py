"""Implements `dpctl graph`, and the options and printing that the plugin's command shares."""

from collections.abc import Collection
from pathlib import Path

import click

from control.dpctl.client import Agent, LocalAgent
from control.dpctl.graph import formats
from control.dpctl.graph.merge import merge_graphs, timestamp
from control.dpctl.output import Record, all_of, print_json, print_records, warn
from control.dpctl.parameters import Name, Since
from control.graph_edges import NodeGraph

graph_options = all_of(
    click.option("--since", type=Since(), default="24h", show_default=True, help="Only traffic since then."),
    click.option(
        "-o",
        "--output",
        type=click.Choice(["table", "json", "dot", "mermaid"]),
        default="table",
        help="A table, JSON for scripts, or a drawing for Graphviz or Mermaid.",
    ),
)


@click.command(short_help="Show who has talked to whom on this node.")
@click.option("-n", "--namespace", type=Name(), help="From or to this namespace.")
@graph_options
@click.pass_obj
def graph(state_dir: Path, namespace: str | None, since: float, output: str) -> None:
    """Show who has talked to whom, by workload, as this node saw it.

    `kubectl dataplane graph` shows the whole cluster.

    \b
    Examples:
      dpctl graph --since 15m
      dpctl graph -n shop -o dot | dot -Tsvg > shop.svg
    """
    print_graph(service_map([ask_graph(LocalAgent(state_dir), since)], [], namespace, is_whole=False), output)


def ask_graph(agent: Agent, since: float) -> NodeGraph:
    found: NodeGraph = agent.ask("graph", NodeGraph, since=since)
    return found


def service_map(
    graphs: Collection[NodeGraph], missing: Collection[str], namespace: str | None, *, is_whole: bool
) -> Record:
    """What `graph -o json` prints."""
    edges = merge_graphs(graphs, is_whole=is_whole)
    if namespace:
        edges = [
            e for e in edges if namespace in (e["source"].get("namespace"), e["destination"].get("namespace"))
        ]
    since = timestamp(min(each.since for each in graphs)) if graphs else None
    return {"since": since, "edges": edges, "missingNodes": sorted(missing)}


def print_graph(found: Record, output: str) -> None:
    edges = found["edges"]
    if output == "json":
        print_json(found)
    elif output == "table":
        print_records(edges, output, formats.HEADER, formats.table_rows)
        if not edges and found["since"]:
            warn(f"no such traffic has been seen since {found['since']}")
    else:
        click.echo("\n".join((formats.dot_lines if output == "dot" else formats.mermaid_lines)(edges)))
