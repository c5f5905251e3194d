"""How long a dual-stack pod waits for its network, and what an idle agent costs a full node."""

import select
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

from bench import usage
from bench.costs import costs, no_samples
from bench.report import Result
from bench.suite import Selection
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import Node
from control.lab.pod import Pod
from tests.harness.lab.crowd import PORT

_BACKENDS = ("ebpf", "netlink")
_FULL_NODE = 110
_BURSTS = 2
_PAUSE_SECONDS = 0.1
_DELIVERY_SECONDS = 5


def run_suite(plan: Selection) -> list[Result]:
    samples = no_samples()
    with Lab(len(_BACKENDS), agents=False) as lab:
        nodes = dict(zip(_BACKENDS, lab.nodes, strict=True))
        for backend, node in nodes.items():
            node.start_agent(f"--backend={backend}")
        print("Adding pods", file=sys.stderr)
        for number in range(plan.rounds):
            for backend, node in nodes.items():
                pod = _sandbox(lab, node, f"single-{number}")
                time.sleep(_PAUSE_SECONDS)
                samples["ADD, ms"][backend].append(_time_adding([pod]))
                pod.cni_del()
        residents = {}
        for backend, node in nodes.items():
            pods = residents[node] = [_sandbox(lab, node, f"burst-{number}") for number in range(_FULL_NODE)]
            for _ in range(_BURSTS):
                for pod in filter(lambda pod: pod.cni_result, pods):
                    pod.cni_del()
                samples[f"{_FULL_NODE} at once, until the last, ms"][backend].append(_time_adding(pods))
        print("Idling", file=sys.stderr)
        pids = {backend: usage.agent_pid(node) for backend, node in nodes.items()}
        for pid in pids.values():
            usage.await_calm(pid)
        samples[f"idle with {_FULL_NODE} pods, % of a core"].update(usage.idle_percent(pids))
        for node, pods in residents.items():
            _require_reachable(node, pods)
    return costs("pods, dual stack", "from the plugin's start to its end", samples)


def _sandbox(lab: Lab, node: Node, name: str) -> Pod:
    return Pod(name, lab.topology.namespace_for(f"{node.name}-{name}"), node, "default", {})


def _time_adding(pods: list[Pod]) -> float:
    """Time the ADDs of the pods, and raise unless all succeed."""
    with ThreadPoolExecutor(len(pods)) as runtime:
        began = time.monotonic()
        list(runtime.map(Pod.cni_add, pods))
        return 1000 * (time.monotonic() - began)


def _require_reachable(node: Node, pods: list[Pod]) -> None:
    for pod, family in product(pods, (4, 6)):
        with pod.socket(family, socket.SOCK_DGRAM) as sink, node.socket(family, socket.SOCK_DGRAM) as sender:
            sink.bind((pod.address(family), PORT))
            sender.sendto(b"?", (pod.address(family), PORT))
            if not select.select([sink], [], [], _DELIVERY_SECONDS)[0]:
                raise LabError(f"pod {pod.name} was added, but {pod.address(family)} is out of reach")
