"""That the benchmark runs and checks its paths. Its figures are not judged here."""

import json
import subprocess
import sys

import msgspec
import pytest

from bench import forwarding, plot
from bench.contenders import NODE_TO_NODE
from bench.load import WORKLOADS
from bench.paths import PATHS, node_to_node
from bench.report import Figure, Result, scores_of
from bench.verify import verify
from control.lab.cluster import Lab
from control.lab.host import LabError
from tests.harness.checkout import CHECKOUT
from tests.harness.lab import binaries
from tests.harness.prerequisites import require

pytestmark = pytest.mark.long

ACROSS_NODES = PATHS[0]


def bench(*arguments):
    command = [sys.executable, "-m", "bench", "--rounds=3", *arguments]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_every_contender_runs_every_workload(in_sandbox):
    for program in ("etcd", "kube-apiserver", "kube-controller-manager", "kube-proxy", "iptables"):
        require(binaries.find(program), program)
    results = json.loads(
        bench(
            "--suite=pods",
            "--suite=node-port",
            "--path=across-nodes",
            "--method=cpu",
            "--family=6",
            "-o",
            "json",
        )
    )["results"]
    forwarded = [result for result in results if result["path"] == "node-port"]
    assert [list(result["scores"]) for result in forwarded] == [list(forwarding.CONTENDERS)]
    results = [result for result in results if result not in forwarded and not result["is_cost"]]
    assert {(result["workload"], result["family"]) for result in results} == {
        (workload.name, 6) for workload in WORKLOADS
    }
    for result in results:
        assert list(result["scores"]) == [contender.name for contender in ACROSS_NODES.contenders]
        assert all(score["rate"]["median"] > 0 for score in result["scores"].values())


def test_the_other_paths_are_as_claimed(in_sandbox):
    paths = ["same-node", "masquerade", "firewall", "vxlan"]
    arguments = ["--suite=pods", "--contender=agent", "--contender=nftables", "--workload=small-udp"]
    shown = bench(
        *arguments, *(f"--path={path}" for path in paths), "--method=cpu", "--family=4", "-o", "json"
    )
    results = [result for result in json.loads(shown)["results"] if not result["is_cost"]]
    assert [result["path"] for result in results] == paths
    assert all(result["scores"]["agent"]["ratio"]["median"] > 0 for result in results)


def test_big_tcp(in_sandbox):
    assert "192 KiB" in bench("--suite=big-tcp", "--method=cpu", "--family=4")


def test_the_plot_shows_each_ratio(tmp_path):
    scores = scores_of({"incumbent": [10, 10], "agent": [14.2, 14.2], "fallback": [9.7, 9.7]})
    run = {"results": [Result("vxlan", "cpu", "", "stream", 4, scores)]}
    (tmp_path / "run.json").write_bytes(msgspec.json.encode(run))
    plot.main([str(tmp_path / "run.json"), str(tmp_path / "plot.svg")], standalone_mode=False)
    assert all(f">{ratio}<" in (tmp_path / "plot.svg").read_text() for ratio in ("1.42", "0.97"))


def test_a_subset_as_a_table(in_sandbox):
    table = bench("--suite=pods", "--contender=node-to-node", "--method=wall", "--family=6")
    assert all(workload.name in table for workload in WORKLOADS)
    assert "two cores" in table
    assert "IPv4" not in table


def test_traffic_that_takes_another_path_is_refused(in_sandbox):
    with Lab(nodes=2, agents=False) as lab:
        route = node_to_node(lab)[4]
        verify(ACROSS_NODES, NODE_TO_NODE, lab, route)
        with pytest.raises(LabError, match="stacks forwarded 0 packets"):
            verify(ACROSS_NODES, NODE_TO_NODE._replace(stack_forwards=True), lab, route)
        with pytest.raises(LabError, match="0 packets came out of a tunnel"):
            verify(ACROSS_NODES, NODE_TO_NODE._replace(tunnels=True), lab, route)
        with pytest.raises(LabError, match=r"the server saw 192\.168\.77\.11"):
            verify(ACROSS_NODES, NODE_TO_NODE, lab, route._replace(seen_as=lab.outside))
        with pytest.raises(LabError, match="packets crossed the switch"):
            verify(ACROSS_NODES, NODE_TO_NODE, lab, route._replace(client=route.server, seen_as=route.server))


def test_ratios_are_taken_round_by_round():
    scores = scores_of({"incumbent": [10, 20, 30], "agent": [15, 30, 45]})
    assert scores["incumbent"].ratio is None
    assert scores["agent"].rate == Figure(median=30, spread=0.25)
    assert scores["agent"].ratio == Figure(median=1.5, spread=0)
