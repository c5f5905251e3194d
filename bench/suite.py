"""One run: build every contender's cluster, verify its paths, then time them side by side."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import product
from typing import NamedTuple

from bench.contenders import Contender
from bench.load import Workload, open_session
from bench.methods import Method, measure
from bench.paths import Routes, TrafficPath
from bench.report import Result, scores_of
from bench.verify import verify
from control.lab.cluster import Lab


class Plan(NamedTuple):
    contenders: Sequence[Contender]
    paths: Sequence[TrafficPath]
    methods: Sequence[Method]
    workloads: Sequence[Workload]
    families: Sequence[int]
    rounds: int


def run_suite(plan: Plan) -> list[Result]:
    results: list[Result] = []
    with ExitStack() as stack:
        labs = {}
        for contender in plan.contenders:
            _progress(f"Starting {contender.name}")
            labs[contender] = stack.enter_context(contender.cluster())
        for path in plan.paths:
            _progress(f"Verifying {path.name}")
            routes = {contender.name: _lay(plan, path, contender, lab) for contender, lab in labs.items()}
            _progress(f"Measuring {path.name}")
            results += _measure_path(plan, path, routes)
    return results


def _lay(plan: Plan, path: TrafficPath, contender: Contender, lab: Lab) -> Routes:
    routes = path.with_pods(lab) if contender.has_pods else path.without_pods(lab)
    for family in plan.families:
        verify(contender, lab, routes[family])
    return routes


def _measure_path(plan: Plan, path: TrafficPath, routes: Mapping[str, Routes]) -> Iterator[Result]:
    for method, workload, family in product(plan.methods, plan.workloads, plan.families):
        with ExitStack() as stack:
            sessions = {
                name: stack.enter_context(open_session(workload, by_family[family]))
                for name, by_family in routes.items()
            }
            rates = measure(method, sessions, plan.rounds)
        yield Result(path.name, method.name, method.unit, workload.name, family, scores_of(rates))


def _progress(step: str) -> None:
    print(step, file=sys.stderr)
