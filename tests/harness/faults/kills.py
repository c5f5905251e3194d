"""Faults of agents. No checked packet may be lost to any of them."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

from control.lab.traffic import ask, eventually
from tests.harness.agents import http_get
from tests.harness.faults.cluster import PATIENCE, PORT
from tests.harness.freezing import paused

_TRIES = 30


def start(node):
    node.start_agent(wait=False)
    node.wait_until_ready(PATIENCE)


def kill_at_any_moment(storm, site, chance):
    time.sleep(chance.uniform(0, 1))
    site.node.stop_agent(SIGKILL)
    time.sleep(chance.uniform(0, 1.5))
    start(site.node)


def kill_during_add(storm, site, chance):
    """Kill the agent in the middle of an ADD.

    The runtime's call then goes to the next agent, or is told to try again if that is slow to start.
    """
    node, longest_step = site.node, chance.uniform(0.001, 0.02)
    for _ in range(_TRIES):
        pod = storm.churn.new_pod(node, {})
        with ThreadPoolExecutor(1) as pool:
            adding = pool.submit(pod.cni_add)
            if was_hit := _kill_if_half_made(pod, adding, longest_step):
                start(node)
        if was_hit and adding.exception() and re.search(r'"code": ?11\b', str(adding.exception())):
            pod.cni_add()
        else:
            adding.result()
        for address in site.server.addresses.values():
            assert ask(pod, address, PORT, timeout=PATIENCE).server == site.server.name
        storm.churn.end_pod(pod)
        if was_hit:
            return
        longest_step /= 2
    raise AssertionError(f"no kill fell within one of {_TRIES} ADDs")


def _kill_if_half_made(pod, adding, step):
    """Lets the agent run in short steps, and kills it if the pod is half made. Says whether it did."""
    agent, record = pod.node.agent, pod.node.state_dir / "ipam.json"
    while not adding.done():
        time.sleep(step)
        with paused(agent):
            attachments = json.loads(record.read_text())["attachments"]
            if any(each["containerId"] == pod.container_id and not each["complete"] for each in attachments):
                pod.node.stop_agent(SIGKILL)
                return True
    return False


def kill_during_sync(storm, site, chance):
    """Kill a new agent after it has begun to read the cluster, and before it serves."""
    node, delay = site.node, chance.uniform(0, 0.5)
    node.stop_agent(SIGKILL)
    for _ in range(_TRIES):
        starts = node.agent_log().count("serving pods")
        node.start_agent(wait=False)
        eventually(lambda: http_get(node, "/readyz"), PATIENCE)
        time.sleep(delay)
        node.stop_agent(SIGKILL)
        if node.agent_log().count("serving pods") == starts:
            start(node)
            return
        delay /= 3
    raise AssertionError(f"no kill fell within one of {_TRIES} starts")
