"""Implements the plugin's `flows`, `graph`, `trace`, `capture` and `ui`."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

import click
import msgspec

from control.dpctl.capture.command import capture_options, write_capture
from control.dpctl.capture.request import CaptureRequest
from control.dpctl.flows import flow_options, print_flows, query_of, warn_if_cut
from control.dpctl.graph.command import graph_options, print_graph
from control.dpctl.output import Record, until_reader_leaves, warn
from control.dpctl.plugin.agents import Agents
from control.dpctl.plugin.cluster_flows import ClusterFlows
from control.dpctl.plugin.cluster_graph import graph_of_cluster
from control.dpctl.plugin.cluster_trace import trace_in_cluster
from control.dpctl.plugin.following import Follower
from control.dpctl.plugin.target import Target, pass_target, target_options
from control.dpctl.trace import print_trace, request_of, trace_arguments
from control.dpctl.ui.command import serve_ui, ui_port_option
from control.workload_names import is_kind, without_kind
from dataplane.errors import DataplaneError


@click.command(short_help="List the connections of all nodes.")
@flow_options
@target_options
@pass_target
def flows(target: Target, /, follow: bool, active: bool, output: str, **choices: Any) -> None:
    """List the cluster's connections, each once, with what the nodes at both ends know of it.

    \b
    Examples:
      kubectl dataplane flows --denied
      kubectl dataplane flows --service shop/db --since 10m
      kubectl dataplane flows -n shop --workload cart --unanswered --active
      kubectl dataplane flows --follow --ip 203.0.113.7 -o json
    """
    query = query_of(follow, active, namespace=target.namespace, **choices)
    with target.agents() as agents, until_reader_leaves():
        if follow:
            follower = Follower(agents, query, warn)
            past, live = follower.start(), map(_line, follower.records())
        else:
            cluster = ClusterFlows(agents)
            past, live = cluster.active(query) if active else cluster.ended(query), None
        warn_if_cut(query, len(past), choices["last"])
        print_flows(list(map(_line, past)), live, output)


def _line(record: Record) -> str:
    return json.dumps(record, separators=(",", ":"))


@click.command(short_help="Show who talks to whom.")
@graph_options
@target_options
@pass_target
def graph(target: Target, since: float, output: str) -> None:
    """Show who has talked to whom in the cluster, by workload.

    \b
    Examples:
      kubectl dataplane graph -n shop --since 15m
      kubectl dataplane graph -o dot | dot -Tsvg > cluster.svg
      kubectl dataplane graph -o json | jq '.edges[] | select(.verdict != "forwarded")'
    """
    with target.agents() as agents:
        print_graph(graph_of_cluster(agents, since, target.namespace), output)


@click.command(short_help="Show what would happen to a new connection.")
@trace_arguments
@target_options
@pass_target
def trace(
    target: Target, /, source: str, destination: tuple[str, int | str], output: str, **options: Any
) -> None:
    """Show what would happen to a new connection, by asking each node on its way.

    Each end is an address, or namespace/name of a pod, Service or workload. With -n, the namespace may be
    left out. The destination may also be a DNS name. Exits with 1 unless every backend would be reached.

    \b
    Examples:
      kubectl dataplane trace shop/cart shop/db:5432
      kubectl dataplane trace -n shop deploy/cart db:postgres
      kubectl dataplane trace shop/cart api.example.com:443
    """
    source, name = (_in_namespace(end, target.namespace) for end in (source, destination[0]))
    request = request_of(source, (name, destination[1]), **options)
    with target.agents() as agents:
        print_trace(trace_in_cluster(agents, **request), output)


def _in_namespace(end: str, namespace: str | None) -> str:
    """Put the namespace before a bare name, and before one that follows only its kind."""
    first, slash, rest = end.partition("/")
    lacks_one = is_kind(first) and "/" not in rest if slash else not {".", ":"} & set(end)
    return f"{namespace}/{end}" if namespace and lacks_one else end


@click.command(short_help="Capture a pod's packets.")
@capture_options
@target_options
@pass_target
def capture(target: Target, /, pod: str, **arguments: Any) -> None:
    """Capture what a pod sends and receives, as a pcap for tcpdump or Wireshark.

    \b
    Examples:
      kubectl dataplane capture shop/cart-1 --port 5432 --duration 10s -w cart.pcap
      kubectl dataplane capture -n shop cart-1 -w - | wireshark -k -i -
    """

    if target.namespace or pod.count("/") > 1:
        pod = without_kind(pod, "pod")

    def start(request: CaptureRequest) -> Iterator[bytes]:
        agents = Agents(target.discover, target.nodes)
        _, node = agents.first(lambda agent: agent.ask("pod-node", pod=request.pod))
        if node not in agents.everyone:
            raise DataplaneError(f"the pod {request.pod} is on {node}, where no agent runs")
        chunks = agents.everyone[node].stream("capture", **msgspec.structs.asdict(request))
        return chain([next(chunks)], chunks)

    write_capture(
        start, f"{target.namespace}/{pod}" if target.namespace and "/" not in pod else pod, **arguments
    )


@click.command(short_help="Show the service map in a browser.")
@ui_port_option
@target_options
@pass_target
def ui(target: Target, port: int) -> None:
    """Serve the service map on this machine's loopback address, and print its URL. Ctrl-C ends it.

    \b
    Examples:
      kubectl dataplane ui
      kubectl dataplane ui -n shop --port 8080
    """
    Agents(target.discover, target.nodes)  # a cluster that cannot be reached is better said here
    serve_ui(target.discover, target.nodes, port, target.namespace)
