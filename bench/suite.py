"""One run: build every contender's cluster, verify its paths, then time them side by side."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, product
from statistics import median
from typing import NamedTuple

from bench import usage
from bench.contenders import Contender
from bench.load import Workload, open_session
from bench.methods import Method, measure
from bench.paths import EndpointsByFamily, TrafficPath, node_to_node
from bench.report import Result, scores_of
from bench.verify import verify
from control.lab.cluster import Lab
from control.lab.node import Node


class Selection(NamedTuple):
    """What the command line chose to measure, and in how many rounds."""

    contenders: Sequence[str]
    paths: Sequence[TrafficPath]
    methods: Sequence[Method]
    workloads: Sequence[Workload]
    families: Sequence[int]
    rounds: int


def run_suite(plan: Selection) -> Iterator[Result]:
    """Yield each path's results as it ends, so that a later one's failure does not cost them."""
    for path in plan.paths:
        yield from _run_path(plan, path)


def _run_path(plan: Selection, path: TrafficPath) -> list[Result]:
    with ExitStack() as stack:
        labs, routes = {}, {}
        for contender in path.contenders:
            if contender.name in plan.contenders:
                _progress(f"Starting {contender.name} for {path.name}")
                lab = labs[contender.name] = stack.enter_context(contender.cluster())
                routes[contender.name] = _lay(plan, path, contender, lab)
        if not routes:
            return []
        _progress(f"Measuring {path.name}")
        agents = {name: lab.nodes for name, lab in labs.items() if lab.nodes[0].agent}
        began, used = time.monotonic(), {node: _cpu_seconds(node) for node in chain(*agents.values())}
        results = list(_measure_path(plan, path, routes))
        percent = 100 / (time.monotonic() - began)
        costs: dict[str, Callable[[Node], float]] = {
            "% of a core": lambda node: percent * (_cpu_seconds(node) - used[node]),
            "MiB of BPF maps": lambda node: (node.dpctl_json("status").get("mapMemoryBytes") or 0) / 2**20,
        }
        for label, cost in costs.items() if agents else ():
            scores = scores_of({name: list(map(cost, nodes)) for name, nodes in agents.items()})
            results.append(Result(path.name, "agent", "each agent meanwhile", label, 4, scores, is_cost=True))
        return results


def _cpu_seconds(node: Node) -> float:
    return usage.cpu_seconds(usage.agent_pid(node))


def _lay(plan: Selection, path: TrafficPath, contender: Contender, lab: Lab) -> EndpointsByFamily:
    routes = path.lay(lab) if contender.has_pods else node_to_node(lab)
    for family in plan.families:
        verify(path, contender, lab, routes[family])
    return routes


def _measure_path(
    plan: Selection, path: TrafficPath, routes: Mapping[str, EndpointsByFamily]
) -> Iterator[Result]:
    baselines = [contender.name for contender in path.baselines if contender.name in routes]
    for method, workload, family in product(plan.methods, plan.workloads, plan.families):
        with ExitStack() as stack:
            sessions = {
                name: stack.enter_context(open_session(workload, by_family[family]))
                for name, by_family in routes.items()
            }
            rates = measure(method, sessions, plan.rounds)
        medians = {name: median(rates[name]) for name in baselines}
        best = max(medians, key=medians.__getitem__, default="")
        yield Result(path.name, method.name, method.unit, workload.name, family, scores_of(rates, best))


def _progress(step: str) -> None:
    print(step, file=sys.stderr)
