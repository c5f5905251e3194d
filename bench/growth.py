"""How a start, memory and a change grow with the cluster.

The objects come from manifests, since an API server needs many minutes to take 100,000.
"""

import json
import socket
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from ipaddress import ip_network
from itertools import product
from typing import NamedTuple

from bench import usage
from bench.costs import costs, no_samples
from bench.probe import ProbedBackend, two_backends
from bench.report import Result
from bench.suite import Selection
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import Node
from control.lab.objects import Manifest
from tests.harness.lab import crowd

_BACKENDS = ("ebpf", "netlink")
_ROUNDS, _CHANGES = 2, 20
_PAUSE_SECONDS = 0.05
_PROBE_SECONDS = 0.0005
_LONGEST_CHANGE_SECONDS = 30
_SPARE_NODE = 20_000


class Dimension(NamedTuple):
    """A kind of object whose number grows, and the sizes at which it is measured.

    `change` makes the change with the given number, and waits until it is in force.
    """

    name: str
    sizes: tuple[int, ...]
    objects: Callable[[int], Iterable[Manifest]]
    change: Callable[[Lab, list[ProbedBackend], int], None]


def _move_endpoint(lab: Lab, backends: list[ProbedBackend], number: int) -> None:
    backend = backends[1 - number % 2]
    lab.apply(backend.endpoint_slice)
    backend.await_traffic(lab.nodes[0])


def _add_or_remove_node(lab: Lab, _backends: list[ProbedBackend], number: int) -> None:
    spare, comes = crowd.node(_SPARE_NODE), number % 2 == 0
    (lab.apply if comes else lab.delete)(spare)
    deadline = time.monotonic() + _LONGEST_CHANGE_SECONDS
    while _has_tunnel_route(lab.nodes[0], spare) != comes:
        if time.monotonic() > deadline:
            raise LabError(f"a Node's route has not changed after {_LONGEST_CHANGE_SECONDS} s")
        time.sleep(_PROBE_SECONDS)


def _has_tunnel_route(node: Node, peer: Manifest) -> bool:
    """Whether the peer's pods are routed into the tunnel, whose routes have a source address of their own."""
    with node.socket(4, socket.SOCK_DGRAM) as probe:
        probe.connect((str(ip_network(peer["spec"]["podCIDR"])[2]), 1))
        return bool(probe.getsockname()[0] != node.address(4))


DIMENSIONS = (
    Dimension("Services", (0, 10_000, 50_000), crowd.services, _move_endpoint),
    Dimension("Nodes", (0, 1000, 5000), crowd.nodes, _add_or_remove_node),
)


def run_suite(_plan: Selection, dimensions: Iterable[Dimension] = DIMENSIONS) -> list[Result]:
    results = []
    for dimension, backend in product(dimensions, _BACKENDS):
        print(f"Measuring {dimension.name} on {backend}", file=sys.stderr)
        samples = no_samples()
        for _, size in product(range(_ROUNDS), dimension.sizes):
            for measure, value in _measure(dimension, size, backend):
                samples[measure][f"{size:,}"].append(value)
        results += costs(f"growth on {backend}", f"costs, by the number of {dimension.name}", samples)
    return results


def _measure(dimension: Dimension, size: int, backend: str) -> Iterator[tuple[str, float]]:
    with Lab(1, agents=False) as lab, two_backends(lab) as backends:
        (node,) = lab.nodes
        listed = {"kind": "List", "items": list(dimension.objects(size))}
        (lab.manifests_dir / "crowd.json").write_text(json.dumps(listed))
        lab.apply(backends[0].service, backends[0].endpoint_slice)
        began = time.monotonic()
        node.start_agent(f"--backend={backend}", wait=False)
        backends[0].await_traffic(node)
        yield "cold start to traffic, ms", 1000 * (time.monotonic() - began)
        usage.await_calm(pid := usage.agent_pid(node))
        yield "CPU time of a start, ms", 1000 * (started := usage.cpu_seconds(pid))
        for number in range(_CHANGES):
            began = time.monotonic()
            dimension.change(lab, backends, number)
            yield "a change until in force, ms", 1000 * (time.monotonic() - began)
            time.sleep(_PAUSE_SECONDS)
        yield "CPU time of a change, ms", 1000 * (usage.cpu_seconds(pid) - started) / _CHANGES
        yield "RSS, MB", usage.resident_megabytes(pid)
        # The crowd's Nodes have no machine behind them.
        if problems := [line for line in node.dpctl_json("status")["problems"] if "no probe is" not in line]:
            raise LabError(f"{size:,} {dimension.name} do not fit: {problems[0]}")
