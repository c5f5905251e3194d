"""Taking over the health checks of a running agent that neither shares its ports nor saves its answers."""

import logging
import queue
import threading
import time
from contextlib import suppress
from dataclasses import replace

from control.agent.health.ports import report_of
from control.agent.health.report import ReportFile
from control.agent.startup.inputs import open_inputs
from control.agent.startup.options import Options
from control.model.cluster import Cluster
from control.model.objects import Changes

log = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 60.0


def write_report_for_predecessor(options: Options, stopping: threading.Event) -> None:
    """Read the cluster once and save the answers, so that the ports do not close for seconds at the swap."""
    if not options.services:
        return
    log.info("the running agent does not lend its health check ports, so reading the Services first")
    cluster = Cluster(options.node_name, options.limits)
    cluster.apply(_objects(options, stopping))
    if own := cluster.own_node:
        cluster.set_addresses(own.addresses, options.node_port_ranges(own))
        ReportFile(options.state_dir).keep(report_of(options, cluster))


def _objects(options: Options, stopping: threading.Event) -> Changes:
    source = open_inputs(replace(options, network_policy="off")).access.source
    deliveries: queue.SimpleQueue[Changes] = queue.SimpleQueue()
    source.start(deliveries.put, lambda: None)
    deadline = time.monotonic() + _LONGEST_WAIT_SECONDS
    try:
        while time.monotonic() < deadline and not stopping.is_set():
            with suppress(queue.Empty):
                return deliveries.get(timeout=0.2)
        return {}
    finally:
        source.stop()
