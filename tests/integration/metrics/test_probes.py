"""/metrics while the agent's loop does not turn."""

import logging

from prometheus_client.parser import text_string_to_metric_families
from pyroute2 import IPRoute

from control.agent.agent import Agent
from control.agent.http.ports import ServedPorts
from control.agent.http.probes import Probes
from control.agent.lifecycle import Freshness
from control.agent.loop import Loop
from control.agent.masquerade.cidrs import NonMasqueradeCidrs
from control.agent.startup.inputs import ClusterAccess, Inputs
from control.agent.startup.options import parse_options
from control.sources.manifests.source import ManifestSource
from control.state_dir import point_to_pins
from dataplane.problems import Problems
from tests.harness.prometheus import select, total


def test_a_scrape_tells_of_a_stuck_loop_without_waiting_for_it(in_sandbox, tmp_path):
    options = parse_options([f"--manifests={tmp_path}", f"--state-dir={tmp_path}"])
    loop, problems = Loop(), Problems(logging.getLogger(__name__))
    point_to_pins(tmp_path, options.bpffs_dir)
    with IPRoute() as iproute:
        inputs = Inputs(
            problems,
            NonMasqueradeCidrs(options, problems),
            ClusterAccess(ManifestSource(tmp_path, options.limits), bool),
        )
        agent, probes = Agent(options, loop, inputs, iproute, ServedPorts(options).health), Probes(loop)
        probes.watch(agent.view, agent.metrics)
        agent.changes.deliver({}, Freshness.CURRENT)
        body = probes.respond("/metrics").body.decode()
    families = list(text_string_to_metric_families(body))
    assert total(select(families, "sync_pending_seconds")) > 0
    assert [sample.value for name in ("synced", "ready") for sample in select(families, name)] == [0, 0]
