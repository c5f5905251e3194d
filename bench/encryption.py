"""Pods' traffic under `--encryption require`, against bare WireGuard between two nodes.

It always runs in an emulated machine, whose kernel is sure to have WireGuard.
"""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path

import msgspec

from bench.load import open_session
from bench.methods import Method, measure, two_cores
from bench.paths import Endpoints, EndpointsByFamily, node_to_node, service_to
from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.traffic import EchoServer
from tests.harness.encryption import check_paths, start_encrypted
from tests.harness.lab.crowd import PORT
from tests.harness.vm import uplinks
from tests.harness.vm.emulator import Guest, is_guest
from tests.harness.wiretap import wiretap

_GUEST = Guest("6.12")
_BASELINE = "bare WireGuard"
_PODS_MTU = 1440
# WireGuard works on kernel threads, so no thread's CPU time has its cost.
_METHOD = Method("wall", "operations per second, in slices of 0.5 s", partial(two_cores, seconds=0.5))


class _Report(msgspec.Struct):
    results: list[Result]


def run_suite(plan: Selection) -> list[Result]:
    if is_guest():
        return list(_measure(plan))
    if not _GUEST.is_available():
        raise LabError(f"the suite `encryption` needs {_GUEST.needs}")
    choices = [f"--workload={each.name}" for each in plan.workloads]
    choices += [f"--family={family}" for family in plan.families]
    print("Measuring encryption in an emulator", file=sys.stderr)
    command = _GUEST.sandboxed(
        "-m", "bench", "--suite=encryption", f"--rounds={plan.rounds}", "-ojson", *choices
    )
    with tempfile.TemporaryDirectory() as folder:
        outcome = _GUEST.run(command, Path(folder))
    if outcome.status != 0:
        raise LabError(f"the emulated benchmark failed:\n{outcome.console}")
    return msgspec.json.decode(outcome.output, type=_Report).results


def _measure(plan: Selection) -> Iterator[Result]:
    with ExitStack() as stack:
        routes = {_BASELINE: _bare(stack)}
        routes |= {
            name: _encrypted(stack, backend) for name, backend in (("agent", "ebpf"), ("fallback", "netlink"))
        }
        for workload, family in product(plan.workloads, plan.families):
            with ExitStack() as open_sessions:
                sessions = {
                    name: open_sessions.enter_context(open_session(workload, by_family[family]))
                    for name, by_family in routes.items()
                }
                scores = scores_of(measure(_METHOD, sessions, plan.rounds), _BASELINE)
            yield Result("encrypted, emulated", _METHOD.name, _METHOD.unit, workload.name, family, scores)


def _bare(stack: ExitStack) -> EndpointsByFamily:
    lab = stack.enter_context(Lab(2, agents=False))
    link = stack.enter_context(uplinks.wireguard(lab))
    for node in lab.nodes:
        node.ip([f"link set {link} mtu {_PODS_MTU}"])
    return node_to_node(lab)


def _encrypted(stack: ExitStack, backend: str) -> EndpointsByFamily:
    lab = stack.enter_context(
        Lab(2, agent_args=[f"--backend={backend}", "--encryption=require"], agents=False)
    )
    start_encrypted(lab)
    routes = service_to(1, lab)
    for route in routes.values():
        _verify(lab, route)
    return routes


def _verify(lab: Lab, route: Endpoints) -> None:
    with wiretap(lab) as clear, EchoServer(route.server, PORT):
        check_paths([(route.client, route.address, PORT)])
    if clear:
        raise LabError(f"the path to {route.address} is not encrypted")
