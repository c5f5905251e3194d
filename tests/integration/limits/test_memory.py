"""What the maps take of the kernel's memory, at their default sizes."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from control.lab.cluster import Lab
from control.lab.traffic import EchoServer, ask
from tests.harness import flood
from tests.harness.agents import status
from tests.harness.lab import crowd
from tests.harness.probes import nft_table
from tests.harness.small_limits import metric

pytestmark = pytest.mark.long

MIB = 2**20


def held_by(process):
    """By the kernel's account, of each map that the process has open."""
    held = {}
    for file in Path(f"/proc/{process.pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            if found := re.search(r"memlock:\t(\d+)\nmap_id:\t(\d+)", file.read_text()):
                held[found[2]] = int(found[1])
    return sum(held.values())


def test_the_agent_says_how_much_the_maps_of_a_large_cluster_take(in_sandbox):
    with Lab(nodes=1, agent_args=["--backend=ebpf"], agents=False) as lab:
        (node,) = lab.nodes
        items = [*crowd.services(5000), *crowd.nodes(500)]
        (lab.manifests_dir / "crowd.json").write_text(
            json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
        )
        lab.start_agents()
        assert metric(node, "map_entries", map="frontends") == 5000
        if (reported := status(node)["mapMemoryBytes"]) is None:
            pytest.skip("this kernel does not measure its maps")
        assert reported == metric(node, "map_memory_bytes") == pytest.approx(held_by(node.agent), rel=0.001)
        assert re.search(rf"Map memory +{reported / MIB:.1f} MiB", node.dpctl("status").stdout)


def test_one_pod_holds_as_many_masqueraded_connections_as_under_kube_proxy_and_memory_follows(in_sandbox):
    with Lab(nodes=1, agent_args=["--backend=ebpf"]) as lab, EchoServer(lab.outside, 8080):
        (node,) = lab.nodes
        busy, other = lab.add_pod(node, "busy"), lab.add_pod(node, "other")
        idle = status(node)["mapMemoryBytes"]
        for address in lab.internet.values():  # so that no SYN waits for a neighbour
            ask(busy, address, 8080)
        with nft_table(
            lab.outside, "chain c { type filter hook prerouting priority raw; tcp flags syn drop; }"
        ):
            busy.run(sys.executable, flood.__file__, "tcp", str(131_072 // 2), *lab.internet.values())
        full = status(node)
        assert full["flows"]["live"] >= 2 * 131_072
        assert full["problems"] == []
        assert {ask(other, address, 8080).server for address in lab.internet.values()} == {"outside"}
        if idle:
            assert full["mapMemoryBytes"] > idle + 50 * MIB
