"""Faults of the API server. No checked packet may be lost to any of them."""

import socket
import time
from contextlib import contextmanager
from signal import SIGKILL

from tests.harness.agents import problem, status
from tests.harness.faults import damage
from tests.harness.faults.background import at_once
from tests.harness.faults.cluster import PATIENCE, service
from tests.harness.probes import nft_table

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


def wreck_and_start_in_blackhole(storm, chance):
    """The one fault here that costs packets. The agents must mend it from what they last knew."""
    lab = storm.scene.lab
    with _blackhole(lab):
        at_once(lambda site: damage.wreck_while_agent_is_down(storm, site, chance), storm.scene.sites)
        assert not any(status(node)["ready"] for node in lab.nodes)
    for node in lab.nodes:
        node.wait_until_ready(PATIENCE)


def claim_api_servers_address(storm, chance):
    """By a Service without endpoints. The agents must still hear that it has gone."""
    lab, port = storm.scene.lab, storm.scene.lab.control_plane.port
    claim = service("claim", 90, [{"port": port}], externalIPs=[str(lab.control_plane.address)])
    lab.apply(claim)
    for node in lab.nodes:
        problem(node, "default/claim does not get")
        with node.entered():
            socket.create_connection((str(lab.control_plane.address), port), PATIENCE).close()
    lab.delete(claim)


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
