"""What policy costs traffic, and how soon a change is in force, in a large cluster on a real API server."""

import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import product
from typing import NamedTuple

from bench import population
from bench.api import create_all
from bench.load import open_session
from bench.methods import measure
from bench.paths import Endpoints
from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import Node
from control.lab.objects import Manifest
from control.lab.pod import Pod
from tests.harness.lab.api_lab import ApiLab
from tests.harness.lab.crowd import PORT

_BACKENDS = ("ebpf", "netlink")
_LOCAL_PODS = 100
_BASELINE = "no-policy"
_PROBE_SECONDS = 0.001
_LONGEST_CHANGE_SECONDS = 10
_WARM_UP_SECONDS = 6  # a new netlink agent judges every packet until it has cleared old conntrack labels
_PAUSE_SECONDS = 0.5  # for the clean-up that follows a change


class _Pair(NamedTuple):
    """Two pods of one node, so that it judges both ends, and little else hides the cost."""

    client: Pod
    server: Pod

    def route(self, family: int) -> Endpoints:
        return Endpoints(family, self.client, self.server.address(family), self.server, self.client)


def run_suite(plan: Selection) -> list[Result]:
    results: list[Result] = []
    with ApiLab(2 * len(_BACKENDS), agents=False) as lab:
        print("Creating 10,000 pods and 1,000 policies", file=sys.stderr)
        lab.apply(objects.definition("adminnetworkpolicies", objects.admin_policy("example", 1)))
        create_all(lab, population.population(PORT))
        for backend, plain, guarded in zip(_BACKENDS, lab.nodes[::2], lab.nodes[1::2], strict=True):
            print(f"Measuring {backend}", file=sys.stderr)
            plain.start_agent(f"--backend={backend}", "--network-policy=off")
            pairs = {_BASELINE: _add_pods(lab, plain, 2)}
            guarded.start_agent(f"--backend={backend}")
            pairs["policy"] = _add_pods(lab, guarded, _LOCAL_PODS)
            time.sleep(_WARM_UP_SECONDS)
            results += _traffic(plan, backend, pairs)
            plain.stop_agent()
            results += _changes(plan, backend, lab, pairs["policy"])
            guarded.stop_agent()
    return results


def _add_pods(lab: Lab, node: Node, count: int) -> _Pair:
    """No two are of the same app, so they share no rules. The first may call the second."""
    places = [(0, 0), (0, 1), *((team, team) for team in range(1, count - 1))]
    pods = [
        lab.add_pod(node, f"{node.name}-{number}", f"team-{team}", population.labels(app))
        for number, (team, app) in enumerate(places)
    ]
    return _Pair(*pods[:2])


def _traffic(plan: Selection, backend: str, pairs: dict[str, _Pair]) -> Iterator[Result]:
    for method, workload, family in product(plan.methods, plan.workloads, plan.families):
        with ExitStack() as stack:
            sessions = {
                name: stack.enter_context(open_session(workload, pair.route(family)))
                for name, pair in pairs.items()
            }
            scores = scores_of(measure(method, sessions, plan.rounds), _BASELINE)
        yield Result(f"policy on {backend}", method.name, method.unit, workload.name, family, scores)


def _changes(plan: Selection, backend: str, lab: Lab, pair: _Pair) -> Iterator[Result]:
    """Each kind of change denies the pair's traffic and allows it again, in turn."""

    def relabel(allows: bool) -> Manifest:
        pair.client.labels = population.labels(0 if allows else 5)
        return {key: value for key, value in pair.client.manifest().items() if key != "status"}

    def edit(allows: bool) -> Manifest:
        return population.policy(0, 1, PORT if allows else PORT + 1)

    def select_everything(allows: bool) -> Manifest:
        """By a selector that no other rule has, so every pod's address joins a new group."""
        changed = edit(allows=False)
        if allows:
            anyone = {"namespaceSelector": {"matchExpressions": [{"key": "group", "operator": "Exists"}]}}
            changed["spec"]["ingress"].append({"from": [anyone]})
        return changed

    def govern_everything(allows: bool) -> Manifest:
        """Every local pod gets new rules."""
        ports = [{"portNumber": {"protocol": "UDP", "port": PORT + allows}}]
        rule = {"action": "Deny", "from": [{"namespaces": {}}], "ports": ports}
        return objects.admin_policy("guard", 1, ingress=[rule])

    kinds: dict[str, Callable[[bool], Manifest]] = {
        "pod-label": relabel,
        "policy-port": edit,
        "policy-with-all-pods-as-peers": select_everything,
        "admin-policy-on-all-pods": govern_everything,
    }
    for family, (name, change) in product(plan.families, kinds.items()):
        rounds = [False, True] * -(-plan.rounds // 2)
        times = [_time_change(lab, pair.route(family), change(allows), allows) for allows in rounds]
        scores = {"denies": times[::2], "allows": times[1::2], "slowest": [max(times)] * 2}
        unit = "milliseconds from the request to the API server until packets follow"
        yield Result(f"a change on {backend}", "wall", unit, name, family, scores_of(scores))
    lab.delete(govern_everything(allows=True))
    lab.apply(edit(allows=True))


def _time_change(lab: Lab, route: Endpoints, manifest: Manifest, allows: bool) -> float:
    with (
        route.server.socket(route.family, socket.SOCK_DGRAM) as server,
        route.client.socket(route.family, socket.SOCK_DGRAM) as client,
    ):
        server.bind(("", PORT))
        server.setblocking(False)

        def passes() -> bool:
            client.sendto(b"?", (route.address, PORT))  # on one node, it has arrived when this returns
            with suppress(BlockingIOError):
                return bool(server.recv(1))
            return False

        time.sleep(_PAUSE_SECONDS)
        if passes() == allows:
            raise LabError(f"traffic is {'allowed' if allows else 'denied'} before the change that does so")
        began = time.monotonic()
        lab.apply(manifest)
        while passes() != allows:
            if time.monotonic() - began > _LONGEST_CHANGE_SECONDS:
                raise LabError(f"a change is not in force after {_LONGEST_CHANGE_SECONDS} s")
            time.sleep(_PROBE_SECONDS)
        return 1000 * (time.monotonic() - began)
