"""What the page asks for: the map, and an edge's flows and trace."""

import threading
import time
from collections.abc import Callable, Mapping

import msgspec
from cachetools import TTLCache, cached

from control.dpctl.flow_table import result_of
from control.dpctl.graph.formats import health_of
from control.dpctl.output import Record
from control.dpctl.plugin.agents import Agents
from control.dpctl.plugin.cluster_flows import ClusterFlows, locate_nodes
from control.dpctl.plugin.cluster_graph import graph_of_cluster
from control.dpctl.plugin.cluster_trace import trace_in_cluster
from control.dpctl.trace_paths import cause_of
from control.dpctl.ui.server import Route
from control.flow_filter import FlowFilter, FlowQuery
from control.graph_edges import End
from dataplane.errors import DataplaneError

_FLOWS_SHOWN = 25
_MOST_NODES_FOLLOWED = 20  # of an edge's, since the page asks every few seconds
_NODES_KEPT_SECONDS = 60
_PAUSE_FACTOR = 10  # listing a busy node's open flows is costly, so the answer serves for that much longer


class _ChosenEdge(msgspec.Struct, frozen=True):
    """An edge of the map, as the page sends it back."""

    source: End
    destination: End
    verdict: str
    protocol: str | None = None
    port: int | None = None
    nodes: list[str] = []

    def flow_filter(self) -> FlowFilter:
        if self.source.other or self.destination.other:
            raise DataplaneError("this edge sums up connections that there was no room to tell apart")
        server = msgspec.to_builtins(self.destination) | ({"port": self.port} if self.port else {})
        if "service" in server:  # which is written with its namespace if its pods are in another
            server["service"] = server["service"].rpartition("/")[2]
        client = msgspec.to_builtins(self.source)
        return FlowFilter(protocol=self.protocol, verdict=self.verdict, client=client, server=server)


class Answers:
    """Answers the page's requests. Each finds the agents anew, so the page outlasts a roll."""

    def __init__(self, find_agents: Callable[[], Agents]) -> None:
        self._find_agents = find_agents
        keep = cached(TTLCache[object, dict[str, Record]](1, _NODES_KEPT_SECONDS), lock=threading.Lock())
        self._located_nodes = keep(lambda: locate_nodes(find_agents()))
        self._last_open: tuple[FlowQuery | None, float, list[Record]] = None, 0, []

    def routes(self) -> dict[str, Route]:
        return {"/api/graph": self._graph, "/api/flows": self._flows, "/api/trace": self._trace}

    def _graph(self, parameters: Mapping[str, str]) -> Record:
        agents = self._find_agents()
        found = graph_of_cluster(agents, int(parameters["since"]))
        if len(agents.missing) == len(agents.nodes):
            raise DataplaneError("; ".join(agents.complaints()))
        edges = [edge | {"health": health_of(edge)} for edge in found["edges"]]
        return found | {"edges": edges, "nodes": len(agents.nodes), "complaints": agents.complaints()}

    def _flows(self, parameters: Mapping[str, str]) -> Record:
        edge = _edge_in(parameters)
        agents, query = self._agents_of(edge), FlowQuery(edge.flow_filter(), _FLOWS_SHOWN)
        cluster = self._flows_of(agents)
        records = [
            *(self._open(cluster, query) if edge.verdict == "forwarded" else []),
            *cluster.ended(query),
        ]
        latest = {(each["node"], each["start"], *each["source"].values()): each for each in records}
        newest = sorted(latest.values(), key=lambda record: record["start"], reverse=True)[:_FLOWS_SHOWN]
        flows = [record | {"result": result_of(record)} for record in newest]
        return {"flows": flows, "nodes": len(agents.nodes), "complaints": agents.complaints()}

    def _trace(self, parameters: Mapping[str, str]) -> Record:
        edge = _edge_in(parameters)
        if edge.protocol not in ("TCP", "UDP", "SCTP"):
            raise DataplaneError("only TCP, UDP and SCTP can be traced")
        found = trace_in_cluster(self._find_agents(), protocol=edge.protocol, **self._connection_of(edge))
        for path in (found, *found["backends"]):
            path["cause"] = None if path["verdict"] in ("forwarded", "partial") else cause_of(path["steps"])
        return found

    def _connection_of(self, edge: _ChosenEdge) -> Record:
        """The ends of a trace. Names outlast pods, but only a record tells what an outsider dials."""
        source, destination = _name_of(edge.source), _name_of(edge.destination)
        if edge.source.workload and not edge.destination.node:
            return {"source": source, "destination": destination, "port": edge.port, "is_target_port": True}
        cluster, query = self._flows_of(self._agents_of(edge)), FlowQuery(edge.flow_filter(), 1)
        if not (records := cluster.ended(query) or cluster.active(query)):
            raise DataplaneError("no recent flow tells which addresses this edge uses")
        dialled = records[0]["destination"]
        return {"source": records[0]["source"]["ip"], "destination": dialled["ip"], "port": dialled["port"]}

    def _open(self, cluster: ClusterFlows, query: FlowQuery) -> list[Record]:
        asked, expires, records = self._last_open
        if asked != query or time.monotonic() >= expires:
            began = time.monotonic()
            records = cluster.active(query)
            self._last_open = query, began + _PAUSE_FACTOR * (time.monotonic() - began), records
        return records

    def _flows_of(self, agents: Agents) -> ClusterFlows:
        cluster = ClusterFlows(agents)
        cluster.note_nodes(self._located_nodes())
        return cluster

    def _agents_of(self, edge: _ChosenEdge) -> Agents:
        agents = self._find_agents()
        agents.nodes = ([node for node in agents.nodes if node in edge.nodes] or agents.nodes)[
            :_MOST_NODES_FOLLOWED
        ]
        return agents


def _edge_in(parameters: Mapping[str, str]) -> _ChosenEdge:
    return msgspec.json.decode(parameters["edge"], type=_ChosenEdge)


def _name_of(end: End) -> str | None:
    """An end, as `trace` takes it."""
    if end.service:
        return end.service if "/" in end.service else f"{end.namespace}/{end.service}"
    return f"{end.namespace}/{end.workload}" if end.workload else end.dns or end.ip
