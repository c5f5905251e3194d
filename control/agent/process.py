"""Starting and stopping the agent."""

import errno
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

from pyroute2 import IPRoute

from control.agent.agent import Agent
from control.agent.flag_types import FlagError
from control.agent.handover import Handover
from control.agent.head_start import HeadStart
from control.agent.loop import Loop
from control.agent.masquerade import Exemptions
from control.agent.options import Options
from control.agent.probes import Probes
from control.agent.queries import queries_of
from control.agent.query_server import QueryServer
from control.agent.state_dir import lock_state_dir, point_to_pins
from control.agent.web import WebServer
from control.defaults import KUBELET_SERVER_FILE, QUERY_SOCKET
from control.sources.source import Source
from dataplane.errors import DataplaneError
from dataplane.node import sysctl
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_PORT_SECONDS = 10


def _open_source(options: Options) -> tuple[Source, Callable[[str], None]]:
    """Also returns how to tell the cluster of a fallback."""
    # Imported here, since each brings libraries that the other does not need.
    try:
        if options.manifests:
            from control.sources.manifests import ManifestSource

            return ManifestSource(options.manifests), lambda message: None
        from control.sources.api import ApiSource

        api = ApiSource(
            options.kubeconfig,
            options.api_server,
            policies=options.network_policy != "off",
            kubelet_server=_kubelet_server(options),
        )
    except DataplaneError as error:
        raise FlagError(str(error)) from None
    return api, partial(api.warn_about_node, options.node_name, "EBPFUnavailable")


def _kubelet_server(options: Options) -> str | None:
    """What the pod's init container has found."""
    found = options.pod_dir and options.pod_dir / KUBELET_SERVER_FILE
    return found.read_text() if found and found.exists() else None


def _require_uplinks(options: Options) -> None:
    present = [name for _, name in socket.if_nameindex()]
    for name in options.uplink:
        if name not in present:
            raise FlagError(f"--uplink: this node has no link {name!r}")


def run(options: Options, head_start: HeadStart | None) -> None:
    problems = Problems(log)
    _require_uplinks(options)
    exemptions = Exemptions(options, problems)
    source, announce_fallback = _open_source(options)
    if os.geteuid() != 0:
        raise DataplaneError("the agent changes the node's network, so it must run as root")
    loop = Loop()
    stopping = _stop_on_signal(loop)
    handover = Handover(options.state_dir, options.pod_dir) if options.pod_dir else None
    lock: BinaryIO | None
    if head_start:
        lock = head_start.lock
        loop.post(head_start.wait)  # before the backend opens, while the source is being read
    else:
        lock = handover.wait_for_turn(stopping) if handover else lock_state_dir(options.state_dir)
    if lock is None:
        return
    with lock, IPRoute() as netlink:
        loop.last_turn = time.monotonic()
        probes = Probes(loop)
        if handover:
            handover.take_charge(probes.respond, step_down=loop.stop)
        _serve_probes(options, probes)
        point_to_pins(options.state_dir, options.bpffs_dir)
        sysctl.open_ledger(options.state_dir)
        agent = Agent(options, loop, source, exemptions, netlink, problems, announce_fallback)
        probes.watch(agent)
        QueryServer(options.state_dir / QUERY_SOCKET, queries_of(agent))
        agent.start()
        loop.run()
        agent.stop()
        (options.state_dir / QUERY_SOCKET).unlink(missing_ok=True)
        log.info("stopped; the kernel goes on forwarding")
        if not stopping.is_set():  # handed over; starting afresh frees the ports, the lock and the memory
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def _serve_probes(options: Options, probes: Probes) -> None:
    """An agent that is ending gives up the lock a moment before its ports."""
    deadline = time.monotonic() + (_PORT_SECONDS if options.pod_dir else 0)
    while True:
        try:
            WebServer(*options.metrics_bind_address, probes.respond)
            return
        except OSError as error:
            if error.errno != errno.EADDRINUSE or time.monotonic() >= deadline:
                raise FlagError(f"--metrics-bind-address: cannot listen: {error.strerror}") from None
        time.sleep(0.02)


def _stop_on_signal(loop: Loop) -> threading.Event:
    stopping = threading.Event()

    def stop() -> None:
        stopping.set()
        loop.stop()

    # From another thread: the handler may interrupt the loop while it holds its queue's lock.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: threading.Thread(target=stop).start())
    return stopping
