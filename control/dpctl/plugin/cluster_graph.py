"""The service map of all nodes."""

from control.dpctl.graph.command import ask_graph, service_map
from control.dpctl.output import Record
from control.dpctl.plugin.agents import Agents


def graph_of_cluster(agents: Agents, since: float, namespace: str | None = None) -> Record:
    graphs = agents.each(lambda agent: ask_graph(agent, since))
    return service_map(graphs.values(), agents.missing, namespace, is_whole=agents.is_whole)
