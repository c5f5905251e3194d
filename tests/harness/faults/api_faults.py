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
    control_plane = storm.cluster.lab.control_plane
    control_plane.stop_api_server()
    at_once(lambda node: problem(node, "cannot watch"), storm.cluster.lab.nodes)
    control_plane.start_api_server()
    _release_stranded_cluster_ips(control_plane)


def _release_stranded_cluster_ips(control_plane):
    """A server that dies while it makes or deletes a Service keeps the addresses allocated for minutes."""
    allocated = control_plane.request("GET", "/apis/networking.k8s.io/v1/ipaddresses")["items"]
    services = control_plane.request("GET", "/api/v1/services")["items"]
    in_use = {address for each in services for address in each["spec"].get("clusterIPs", ())}
    for each in allocated:
        if each["metadata"]["name"] not in in_use:
            control_plane.delete(each | {"apiVersion": "networking.k8s.io/v1", "kind": "IPAddress"})


def blackhole_api_server(storm, chance):
    """Drop the nodes' packets to the API server. In a long run, this may outlast their connections."""
    seconds = chance.uniform(1, 3)
    with _blackhole(storm.cluster.lab):
        time.sleep(_PAST_KEEPALIVE if storm.is_long and chance.random() < 0.3 else seconds)


def start_agents_in_blackhole(storm, chance):
    lab = storm.cluster.lab
    with _blackhole(lab):
        for node in lab.nodes:
            node.stop_agent(SIGKILL)
            node.start_agent(wait=False)
        assert not any(status(node)["ready"] for node in lab.nodes)
        time.sleep(chance.uniform(1, 3))
    for node in lab.nodes:
        node.wait_until_ready(PATIENCE)


def wreck_and_start_in_blackhole(storm, chance):
    """Wreck the nodes and start their agents without the API server, so that they repair from their journals.

    This is the one fault here that costs packets.
    """
    lab = storm.cluster.lab
    with _blackhole(lab):
        at_once(lambda site: damage.wreck_while_agent_is_down(storm, site, chance), storm.cluster.sites)
        assert not any(status(node)["ready"] for node in lab.nodes)
    for node in lab.nodes:
        node.wait_until_ready(PATIENCE)


def claim_api_servers_address(storm, chance):
    """Give the API server's address to a Service without endpoints. The agents must still see it deleted."""
    lab, port = storm.cluster.lab, storm.cluster.lab.control_plane.port
    claim = service("claim", 90, [{"port": port}], externalIPs=[str(lab.control_plane.address)])
    lab.apply(claim)
    for node in lab.nodes:
        problem(node, "default/claim does not get")
        with node.entered():
            socket.create_connection((str(lab.control_plane.address), port), PATIENCE).close()
    lab.delete(claim)


@contextmanager
def _blackhole(lab):
    """Cut the nodes off from the API server. The churn, which runs elsewhere, goes on."""
    port = lab.control_plane.port
    chains = (
        f"chain in {{ type filter hook input priority 0; iif != lo tcp dport {port} drop; }}\n"
        f"chain out {{ type filter hook output priority 0; oif != lo tcp sport {port} drop; }}"
    )
    with nft_table(lab.outside, chains):
        yield
