"""A roll of the DaemonSet. No checked packet and no health check may be lost to it."""

import tempfile
import time
from pathlib import Path

from control.defaults import HANDOVER_FILE
from tests.harness.agent_pod import AgentPod
from tests.harness.faults.kills import start
from tests.harness.load_balancer import health_checked, probes_of


def roll_and_perhaps_undo(storm, site, chance):
    node = site.node
    with tempfile.TemporaryDirectory() as folder:
        old, new = (AgentPod(node, Path(folder, name)) for name in ("old", "new"))
        node.stop_agent()
        with old.running():
            old.wait_for("serving pods")
            with new.running() as newer, health_checked(storm.cluster.lab.outside, probes_of(node, {})):
                old.wait_for("stopped")
                if chance.random() < 0.5:
                    new.wait_for("serving pods")
                else:
                    time.sleep(chance.uniform(0, 1))
                    newer.terminate()
                    old.wait_for("serving pods", times=2)
                    newer.wait()
    (node.state_dir / HANDOVER_FILE).unlink()  # the usual agent has none
    start(node)
