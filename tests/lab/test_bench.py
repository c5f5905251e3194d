"""That the benchmark runs and checks its paths. Its figures are not judged here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from bench import forwarding
from bench.contenders import CONTENDERS
from bench.load import WORKLOADS
from bench.paths import PATHS
from bench.report import Figure, scores_of
from bench.verify import verify
from control.lab import binaries
from control.lab.cluster import Lab
from control.lab.host import LabError
from tests.prerequisites import require

CHECKOUT = Path(__file__).resolve().parents[2]
NODE_TO_NODE = next(contender for contender in CONTENDERS if contender.name == "node-to-node")


def bench(*arguments):
    command = [sys.executable, "-m", "bench", "--rounds=3", *arguments]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_contender_runs_every_workload(in_sandbox):
    for program in ("etcd", "kube-apiserver", "kube-controller-manager", "kube-proxy", "iptables"):
        require(binaries.find(program), program)
    results = json.loads(
        bench("--suite=pods", "--suite=node-port", "--method=cpu", "--family=6", "-o", "json")
    )["results"]
    forwarded = [result for result in results if result["path"] == "node-port"]
    assert [list(result["scores"]) for result in forwarded] == [list(forwarding.CONTENDERS)]
    results = [result for result in results if result not in forwarded]
    assert {(result["workload"], result["family"]) for result in results} == {
        (workload.name, 6) for workload in WORKLOADS
    }
    for result in results:
        assert list(result["scores"]) == [contender.name for contender in CONTENDERS]
        assert all(score["rate"]["median"] > 0 for score in result["scores"].values())


def test_a_subset_as_a_table(in_sandbox):
    table = bench("--suite=pods", "--contender=node-to-node", "--method=wall", "--family=6")
    assert all(workload.name in table for workload in WORKLOADS)
    assert "two cores" in table
    assert "IPv4" not in table


def test_traffic_that_takes_another_path_is_refused(in_sandbox):
    with Lab(nodes=2, agents=False) as lab:
        route = PATHS[0].without_pods(lab)[4]
        verify(NODE_TO_NODE, lab, route)
        with pytest.raises(LabError, match="stacks forwarded 0 packets"):
            verify(NODE_TO_NODE._replace(stack_forwards=True), lab, route)
        with pytest.raises(LabError, match=r"the server saw 192\.168\.77\.11"):
            verify(NODE_TO_NODE, lab, route._replace(seen_as=lab.outside))
        with pytest.raises(LabError, match="packets crossed the switch"):
            verify(NODE_TO_NODE, lab, route._replace(client=route.server, seen_as=route.server))


def test_ratios_are_taken_round_by_round():
    scores = scores_of({"incumbent": [10, 20, 30], "agent": [15, 30, 45]})
    assert scores["incumbent"].ratio is None
    assert scores["agent"].rate == Figure(median=30, spread=0.25)
    assert scores["agent"].ratio == Figure(median=1.5, spread=0)
