"""Starting and stopping the agent."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from pyroute2 import IPRoute

from control.agent.agent import Agent
from control.agent.api.server import QueryServer
from control.agent.health.ports import inherited_report
from control.agent.http.node_listener import NodeListener
from control.agent.http.ports import ServedPorts
from control.agent.http.probes import Probes
from control.agent.loop import Loop
from control.agent.startup.handover import Handover
from control.agent.startup.inputs import Inputs
from control.agent.startup.options import Options
from control.agent.startup.precompile import Precompile
from control.defaults import QUERY_SOCKET
from control.state_dir import lock_state_dir, name_node, point_to_pins
from dataplane.cni.install import install_plugin, installed_plugins
from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl

log = logging.getLogger(__name__)


def run(options: Options, inputs: Inputs, precompile: Precompile | None, ports: ServedPorts) -> None:
    """Take the node's lock and ports, run the agent until it is stopped, and start afresh if need be."""
    loop = Loop()
    stopping = threading.Event()
    handover = Handover(options, options.pod_dir, ports, stopping) if options.pod_dir else None

    def stop() -> None:
        stopping.set()
        if not handover:  # which stops the loop itself
            loop.stop()

    _on_signal(stop)
    lock: BinaryIO | None
    if precompile:
        lock = precompile.lock
    else:
        lock = handover.wait_for_turn() if handover else lock_state_dir(options.state_dir)
    if lock is None:
        return
    with lock, IPRoute() as iproute:
        loop.last_turn = time.monotonic()
        probes = Probes(loop)
        web = ports.take_charge(probes.respond, inherited_report(options, ports.health.last_report()))
        if handover:
            handover.take_charge(probes.respond, step_down=loop.stop)
        _update_plugin(options)
        point_to_pins(options.state_dir, options.bpffs_dir)
        name_node(options.state_dir, options.node_name)
        sysctl.load_overrides(options.state_dir)
        agent = Agent(options, loop, inputs, iproute, ports.health)
        probes.watch(agent.view, agent.metrics)
        QueryServer(options.state_dir / QUERY_SOCKET, agent.queries, options.limits)
        if options.metrics_on_node_address:
            NodeListener(web, ports.listeners, lambda: agent.view.cluster.own_node, inputs.problems).follow(
                loop
            )
        agent.start(precompile.wait if precompile else None)
        loop.run()
        agent.stop()
        (options.state_dir / QUERY_SOCKET).unlink(missing_ok=True)
        ports.finish()
        log.info("stopped; the kernel goes on forwarding")
        if not stopping.is_set():  # starting afresh frees the lock, the memory and all else
            if agent.has_lost_state_dir or (handover and handover.shares_ports):
                ports.listeners.keep_across_exec()
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _update_plugin(options: Options) -> None:
    """Replace an installed plugin at once: an earlier release's fails STATUS, so the Node turns NotReady."""
    with suppress(DataplaneError, OSError):  # the agent meets the same fault, and reports it
        if installed_plugins(options.cni_bin_dir):
            install_plugin(options.cni_bin_dir)


def _on_signal(stop: Callable[[], None]) -> None:
    # From another thread: the handler may interrupt the loop while it holds its queue's lock.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=stop).start())
