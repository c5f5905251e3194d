"""What the agent's cgroup is charged, which is what its container must request."""

import secrets
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import population, usage
from bench.api import create_all
from bench.report import Figure, Result, Score
from bench.suite import Selection
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import Node
from tests.harness.lab import crowd
from tests.harness.lab.api_lab import InClusterApiLab
from tests.harness.lab.cgroups import Cgroups
from tests.harness.lab.crowd import PORT

_BACKENDS = ("ebpf", "netlink")
_MIB = 2**20
REPLICAS, SERVICES, NODES, LOCAL_PODS = 20, 5000, 500, 110
# In version 1, then in version 2.
_CHARGED = ("memory.usage_in_bytes", "memory.current")
_PEAK = ("memory.max_usage_in_bytes", "memory.peak")


def run_suite(_plan: Selection) -> list[Result]:
    rows: defaultdict[tuple[str, str], dict[str, Score]] = defaultdict(dict)
    with InClusterApiLab(3 * len(_BACKENDS), agents=False) as lab:
        unused_nodes = iter(lab.nodes)

        def measure(size: str, local_pods: int) -> None:
            print(f"Measuring {size}", file=sys.stderr)
            for backend in _BACKENDS:
                for name, value in _measure(lab, next(unused_nodes), backend, local_pods):
                    rows[backend, name][size] = Score(Figure(value / _MIB, 0), None)

        measure("nothing", 0)
        create_all(lab, population.population(PORT, REPLICAS))
        measure("Pods", LOCAL_PODS)
        create_all(lab, crowd.services(SERVICES))
        lab.apply(*crowd.nodes(NODES))
        measure("Pods, Services, Nodes", LOCAL_PODS)
    return [
        Result(f"memory on {backend}", "wall", "MiB, in one start each", name, 4, scores, is_cost=True)
        for (backend, name), scores in rows.items()
    ]


def _measure(lab: Lab, node: Node, backend: str, local_pods: int) -> Iterator[tuple[str, int]]:
    with _memory_cgroup() as cgroup:
        join = ["sh", "-ec", 'echo $$ >"$0/cgroup.procs"; exec "$@"', str(cgroup)]
        node.start_agent(f"--backend={backend}", wrapper=join)
        try:
            for number in range(local_pods):
                team = f"team-{number % population.NAMESPACES}"
                lab.add_pod(node, f"{node.name}-{number}", team, population.labels(number // 10))
            usage.await_calm(pid := usage.agent_pid(node))
            yield "charged at rest", _read(cgroup, _CHARGED)
            yield "charged at the peak", _read(cgroup, _PEAK)
            yield "the agent's own pages", _status(pid, "RssAnon")
            yield "its mapped files, which were cached already", _status(pid, "RssFile")
        finally:
            node.stop_agent()


@contextmanager
def _memory_cgroup() -> Iterator[Path]:
    cgroups = Cgroups(f"dataplane-lab-memory-{secrets.token_hex(4)}")
    try:
        cgroups.create()
        folders = (folder for folder in cgroups.folders if any((folder / name).exists() for name in _PEAK))
        if (folder := next(folders, None)) is None:
            raise LabError("this machine has no memory controller that records a peak")
        yield folder
    finally:
        cgroups.remove()


def _read(cgroup: Path, names: tuple[str, ...]) -> int:
    return next(int((cgroup / name).read_text()) for name in names if (cgroup / name).exists())


def _status(pid: int, field: str) -> int:
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0])
