"""A hit beside CoreDNS as a cache on the same node, and a miss beside no cache at all.

One client asks and waits. CPU time is that of the client, the servers and the agents together.
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import dns.message

from bench.contenders import BASELINE
from bench.methods import interleave
from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab.cluster import Lab
from control.lab.pod import Pod
from control.lab.traffic import Connection, eventually
from tests.harness.lab.coredns import CLUSTER_DNS, PORT, coredns, exchange, publish_as_cluster_dns

# The agent's work on misses has a budget for each second, which a shorter slice would not see whole.
_SLICE_SECONDS = {"hit": 0.1, "miss": 1.0}
_MOST_ROUNDS = 9
_ZONE = "$TTL 300\n@ SOA ns admin 1 7200 1800 86400 300\n* A 10.96.0.80\n"
_QUERY = dns.message.make_query("00000000.cluster.local.", "A").to_wire()
_LABEL = slice(13, 21)


class _Setup(NamedTuple):
    """One contender's pods, and the processes that work for it."""

    client: Pod
    local_cache: Pod
    processes: list[int]


def _set_up(stack: ExitStack, flag: str) -> _Setup:
    lab = stack.enter_context(Lab(2, agent_args=["--backend=ebpf", flag]))
    client, local = (lab.add_pod(lab.nodes[0], name) for name in ("client", "local-cache"))
    server = lab.add_pod(lab.nodes[1], "coredns")
    publish_as_cluster_dns(lab, server)
    servers = [
        stack.enter_context(coredns(lab, server, ". {\nfile zone cluster.local\n}", {"zone": _ZONE})),
        stack.enter_context(coredns(lab, local, f". {{\ncache\nforward . {server.address(4)}\n}}", {})),
    ]
    eventually(lambda: exchange(client, CLUSTER_DNS[4], _QUERY, timeout=0.2))
    return _Setup(client, local, [p.pid for p in (*servers, *(node.agent for node in lab.nodes)) if p])


def _cpu_seconds(processes: list[int]) -> float:
    threads = (task for process in processes for task in Path(f"/proc/{process}/task").iterdir())
    return (
        time.thread_time() + sum(int((task / "schedstat").read_text().split()[0]) for task in threads) / 1e9
    )


def _fresh_names() -> Iterator[bytes]:
    return (
        _QUERY[: _LABEL.start] + b"%08d" % number + _QUERY[_LABEL.stop :] for number in itertools.count(1)
    )


def _sample(asker: Connection, queries: Iterator[bytes], seconds: float, clock: Callable[[], float]) -> float:
    send, receive, count = asker.socket.send, asker.socket.recv, 0
    started, deadline = clock(), time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        for query in itertools.islice(queries, 50):
            send(query)
            receive(512)
        count += 50
    return count / (clock() - started)


def run_suite(plan: Selection) -> list[Result]:
    results = []
    with ExitStack() as stack:
        print("Starting CoreDNS and the agents", file=sys.stderr)
        cached, plain = _set_up(stack, "--dns-max-ttl=5m"), _set_up(stack, "--no-dns-cache")
        fresh, rounds = _fresh_names(), min(plan.rounds, _MOST_ROUNDS)
        for method, workload, family in itertools.product(plan.methods, _SLICE_SECONDS, plan.families):
            rival = plain.local_cache.address(family) if workload == "hit" else CLUSTER_DNS[family]
            samplers = {}
            for name, setup, server in ((BASELINE, plain, rival), ("agent", cached, CLUSTER_DNS[family])):
                asker = stack.enter_context(Connection(setup.client, server, PORT, "udp"))
                clock = partial(_cpu_seconds, setup.processes) if method.name == "cpu" else time.perf_counter
                queries = itertools.repeat(_QUERY) if workload == "hit" else fresh
                samplers[name] = partial(_sample, asker, queries, _SLICE_SECONDS[workload], clock)
            unit = "queries per CPU-second" if method.name == "cpu" else "queries per second, one at a time"
            unit += f", in {rounds} rounds of 0.1 s for hits and 1 s for misses"
            scores = scores_of(interleave(samplers, rounds))
            results.append(Result("dns", method.name, unit, workload, family, scores))
    return results
