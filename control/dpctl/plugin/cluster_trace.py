"""Traces a connection by asking each node on its path for its own leg."""

from collections import defaultdict
from typing import Any

from control.dpctl.output import Record
from control.dpctl.plugin.agents import Agents
from control.dpctl.trace_paths import ask_legs, follow_paths
from control.trace_legs import Leg, LegResult, TraceStart
from dataplane.errors import DataplaneError


def trace_in_cluster(agents: Agents, **request: Any) -> Record:
    """Give what `trace -o json` prints. The leg of a node that does not answer is computed by another."""
    guide, start = _start(agents, request)
    computed: set[str] = set()

    def ask(legs: list[Leg]) -> list[LegResult]:
        by_node: dict[str, list[Leg]] = defaultdict(list)
        for leg in legs:
            by_node[leg.node].append(leg)
        answers = agents.on(
            by_node.keys() & agents.everyone.keys(),
            lambda node: ask_legs(agents.everyone[node], by_node[node]),
        )
        for node in by_node.keys() - answers.keys():
            if node == guide:
                raise DataplaneError(agents.missing[node])
            computed.add(node)
            answers[node] = ask_legs(agents.everyone[guide], by_node[node])
        results = {node: iter(each) for node, each in answers.items()}
        return [next(results[leg.node]) for leg in legs]

    found = follow_paths(start, ask)
    for node in sorted(computed):
        reason = agents.missing.get(node, "no agent runs there")
        found["warnings"].append(f"{guide} has computed the steps on {node}, which did not answer: {reason}")
    return found


def _start(agents: Agents, request: Record) -> tuple[str, TraceStart]:
    """Have the source's own node begin, if it answers: only it knows what its pod was given for a name."""
    guide, home = agents.first(lambda agent: agent.ask("trace-source", source=request["source"]))
    if home in agents.everyone and agents.on([home], lambda node: agents.everyone[node].ask("own-node")):
        guide = home
    return guide, agents.everyone[guide].ask("trace", TraceStart, **request)
