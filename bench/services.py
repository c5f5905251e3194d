"""kube-proxy and the agent at 5,000 Services on a real API server: starting, following a change, idling."""

import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager

from bench import usage
from bench.api import ApiWriter, create_all
from bench.contenders import BASELINE
from bench.costs import Samples, costs, no_samples
from bench.probe import ProbedBackend, two_backends
from bench.report import Result
from bench.suite import Selection
from control.lab.node import READY_TIMEOUT, Node
from tests.harness.lab import crowd
from tests.harness.lab.api_lab import ApiLab, InClusterApiLab
from tests.harness.lab.kube_proxy import KubeProxy

SERVICES = 5000
ROUNDS, CHANGES = 3, 6
_PAUSE_SECONDS = 1.5  # kube-proxy holds back a change that comes within a second of the last
_POLL_SECONDS = 0.03

_START, _START_CPU = "cold start to traffic, ms", "CPU time of a start, ms"
_CHANGE, _CHANGE_CPU = "slice change to traffic, ms", "CPU time of a change, ms"
_MEMORY, _RESTART, _IDLE = "RSS, MB", "restart to ready, ms", "idle, % of a core"


@contextmanager
def _kube_proxy(lab: ApiLab, node: Node) -> Iterator[int]:
    with KubeProxy(node, lab.control_plane.kubeconfig) as proxy:
        yield proxy.pid


@contextmanager
def _agent(_lab: ApiLab, node: Node, *flags: str) -> Iterator[int]:
    node.start_agent(*flags, wait=False)
    yield usage.agent_pid(node)
    node.stop_agent()


_CONTENDERS: dict[str, Callable[[ApiLab, Node], AbstractContextManager[int]]] = {
    BASELINE: _kube_proxy,
    "agent": lambda lab, node: _agent(lab, node, "--backend=ebpf"),
    "fallback": lambda lab, node: _agent(lab, node, "--backend=netlink"),
}


def run_suite(_plan: Selection, services: int = SERVICES) -> list[Result]:
    with InClusterApiLab(1, agents=False) as lab, two_backends(lab) as backends:
        print(f"Creating {services:,} Services", file=sys.stderr)
        create_all(lab, [*crowd.services(services - 1), backends[0].service, backends[0].endpoint_slice])
        samples = _compare(lab, backends)
    title = f"{services:,} Services"
    restarts, idling = ({measure: samples.pop(measure)} for measure in (_RESTART, _IDLE))
    return [
        *costs(title, "costs, with the share of kube-proxy's", samples, BASELINE),
        *costs(title, "while nothing changes", idling),
        *costs(title, "over what the last agent left", restarts),
    ]


def _compare(lab: ApiLab, backends: list[ProbedBackend]) -> Samples:
    """Only one contender runs at a time, each time on a new node.

    The cluster has no other Node meanwhile: one without an agent would be probed and waited for as faulty.
    """
    samples = no_samples()
    for number in range(ROUNDS):
        for name in random.Random(number).sample(list(_CONTENDERS), len(_CONTENDERS)):
            print(f"Measuring {name}", file=sys.stderr)
            lab.delete(lab.nodes[-1].manifest())
            for measure, value in _take_turn(lab, lab.add_node(), name, backends):
                samples[measure][name].append(value)
    return samples


def _take_turn(
    lab: ApiLab, node: Node, name: str, backends: list[ProbedBackend]
) -> Iterator[tuple[str, float]]:
    began = time.monotonic()
    with _CONTENDERS[name](lab, node) as pid:
        backends[0].await_traffic(node)
        yield _START, 1000 * (time.monotonic() - began)
        usage.await_calm(pid)
        yield _START_CPU, 1000 * (started := usage.cpu_seconds(pid))
        yield from ((_CHANGE, each) for each in _time_changes(lab, node, backends))
        yield _CHANGE_CPU, 1000 * (usage.cpu_seconds(pid) - started) / CHANGES
        yield _MEMORY, usage.resident_megabytes(pid)
        yield _IDLE, usage.idle_percent({name: pid}, rounds=1)[name][0]
    if name != BASELINE:
        began = time.monotonic()
        with _CONTENDERS[name](lab, node):
            while not node.is_ready() and time.monotonic() - began < READY_TIMEOUT:
                time.sleep(_POLL_SECONDS)
            node.wait_until_ready(timeout=0)
            yield _RESTART, 1000 * (time.monotonic() - began)


def _time_changes(lab: ApiLab, node: Node, backends: list[ProbedBackend]) -> Iterator[float]:
    """From the request to the API server until packets follow. It ends with the first backend again."""
    with closing(ApiWriter(lab)) as writer:
        for backend in backends[::-1] * (CHANGES // 2):
            began = time.monotonic()
            writer.begin_replacing(backend.endpoint_slice)
            backend.await_traffic(node)
            yield 1000 * (time.monotonic() - began)
            writer.finish()
            time.sleep(_PAUSE_SECONDS)
