"""The agent's resident memory with many Services from a real API server."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from bench import usage
from bench.api import create_all, store_all
from bench.probe import two_backends
from bench.report import Figure, Result, Score
from bench.suite import Selection
from tests.harness.lab import crowd
from tests.harness.lab.api_lab import InClusterApiLab

_BACKENDS = ("ebpf", "netlink")
_OBJECTS_PER_SERVICE = 2


def run_suite(_plan: Selection, sizes: Sequence[int] = (0, 5000, 50_000)) -> list[Result]:
    scores: defaultdict[str, dict[str, Score]] = defaultdict(dict)
    objects, created = crowd.services(max(sizes)), 0
    with InClusterApiLab(1, agents=False) as lab, two_backends(lab) as (probed, _):
        lab.delete(lab.nodes[0].manifest())
        create_all(lab, [probed.service, probed.endpoint_slice])
        for size in sizes:
            print(f"Measuring {size:,} Services", file=sys.stderr)
            store_all(lab, islice(objects, (size - created) * _OBJECTS_PER_SERVICE))
            created = size
            for backend in _BACKENDS:
                node = lab.add_node()
                node.start_agent(f"--backend={backend}", wait=False)
                probed.await_traffic(node)
                usage.await_calm(pid := usage.agent_pid(node))
                scores[backend][f"{size:,}"] = Score(Figure(usage.resident_megabytes(pid), 0), None)
                node.stop_agent()
                lab.delete(node.manifest())
    unit = "RSS in MB, by the number of Services, in one start each"
    return [Result("api-growth", "wall", unit, name, 4, each, is_cost=True) for name, each in scores.items()]
