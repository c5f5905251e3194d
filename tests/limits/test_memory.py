"""What the maps take of the kernel's memory, at their default sizes."""

import json
import re
from contextlib import suppress
from pathlib import Path

import pytest

from bench import crowd
from control.lab.cluster import Lab
from tests.limits.cramped import metric
from tests.node.agents import status

MIB = 2**20
UNPINNED = 0.3 * MIB  # the programs' scratch space


def held_by(process):
    """By the kernel's account, of each map that the process has open."""
    held = {}
    for file in Path(f"/proc/{process.pid}/fdinfo").iterdir():
        with suppress(FileNotFoundError):
            if found := re.search(r"memlock:\t(\d+)\nmap_id:\t(\d+)", file.read_text()):
                held[found[2]] = int(found[1])
    return sum(held.values())


def test_the_maps_of_a_large_cluster_take_at_most_64_mib_and_the_agent_says_how_much(in_sandbox):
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
        assert reported + UNPINNED <= 64 * MIB
