"""How long the kubectl plugin takes to gather and join the answers of 200 agents.

The agents' answers are replayed by a stand-in for the API server, since each would come from its own node.
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab.host import LabError
from tests.harness.lab.made_up_cluster import MadeUpCluster
from tests.harness.lab.stand_in_api import StandInApi

NODES, ROUNDS = 200, 5
_PODS_PER_NODE, _REPLICAS, _NAMESPACES = 30, 10, 30
_CALLS, _CONNECTIONS_PER_CALL = 25, 9  # which fill each agent's recent records
# What starting `dpctl relay` in a pod takes, and a round trip from a distant laptop.
_EXEC_SECONDS, _ROUND_TRIP_SECONDS = 0.4, 0.05
_COMMANDS = ("flows", "flows --denied --service SERVICE", "flows --since 10m", "graph", "graph -o json")


def run_suite(_plan: Selection) -> list[Result]:
    print(f"Making up the traffic of {NODES} nodes", file=sys.stderr)
    workloads = NODES * _PODS_PER_NODE // _REPLICAS
    cluster = MadeUpCluster(
        NODES, workloads, min(_NAMESPACES, workloads), _REPLICAS, _CALLS, _CONNECTIONS_PER_CALL
    )
    with (
        TemporaryDirectory() as folder,
        StandInApi(Path(folder), cluster.agents, _EXEC_SECONDS, _ROUND_TRIP_SECONDS) as server,
    ):
        edges = json.loads(_run(server.kubeconfig, "graph -o json"))["edges"]
        if (counted := sum(edge["connections"] for edge in edges)) != cluster.connections:
            raise LabError(f"the map has {counted:,} of {cluster.connections:,} connections")
        print(f"The map has {len(edges):,} edges, of {counted:,} connections", file=sys.stderr)
        denied = next((edge["destination"]["service"] for edge in edges if "policy" in edge), "none")
        # In the first round the agents work their answers out.
        times = {
            command: [
                _time(server.kubeconfig, command.replace("SERVICE", denied)) for _ in range(1 + ROUNDS)
            ][1:]
            for command in _COMMANDS
        }
    unit = f"seconds for {NODES} nodes, in {ROUNDS} rounds"
    return [
        Result("cluster-view", "wall", unit, command, 4, scores_of({"plugin": each}), is_cost=True)
        for command, each in times.items()
    ]


def _time(kubeconfig: Path, command: str) -> float:
    began = time.monotonic()
    _run(kubeconfig, command)
    return time.monotonic() - began


def _run(kubeconfig: Path, command: str) -> str:
    plugin = [sys.executable, "-m", "control.dpctl.plugin.main", f"--kubeconfig={kubeconfig}"]
    plugin.append("--request-timeout=10m")  # for the first round, in which one process does all nodes' work
    done = subprocess.run([*plugin, *command.split()], capture_output=True, text=True, check=False)
    if done.returncode:
        raise LabError(f"`{command}` failed: {done.stderr}")
    return done.stdout
