"""Faults of the API server. No checked packet may be lost to any of them."""

import time
from contextlib import contextmanager
from signal import SIGKILL

from tests.faults.background import at_once
from tests.faults.scene import PATIENCE
from tests.node.agents import problem, status
from tests.traffic.probes import nft_table

_PAST_KEEPALIVE = 40


def restart_api_server(storm, chance):
    control_plane = storm.scene.lab.control_plane
    control_plane.stop_api_server()
    at_once(lambda node: problem(node, "cannot watch"), storm.scene.lab.nodes)
    control_plane.start_api_server()


def blackhole_api_server(storm, chance):
    """In a long run, at times for so long that the agents give their connections up."""
    seconds = chance.uniform(1, 3)
    with _blackhole(storm.scene.lab):
        time.sleep(_PAST_KEEPALIVE if storm.is_long and chance.random() < 0.3 else seconds)


def start_agents_in_blackhole(storm, chance):
    lab = storm.scene.lab
    with _blackhole(lab):
        for node in lab.nodes:
            node.stop_agent(SIGKILL)
            node.start_agent(wait=False)
        assert not any(status(node)["ready"] for node in lab.nodes)
        time.sleep(chance.uniform(1, 3))
    for node in lab.nodes:
        node.wait_until_ready(PATIENCE)


@contextmanager
def _blackhole(lab):
    """For the nodes only, so the churn goes on."""
    port = lab.control_plane.port
    chains = (
        f"chain in {{ type filter hook input priority 0; iif != lo tcp dport {port} drop; }}\n"
        f"chain out {{ type filter hook output priority 0; oif != lo tcp sport {port} drop; }}"
    )
    with nft_table(lab.outside, chains):
        yield
