"""Two agents' pods on one node, as during a roll: the younger runs the node, and the older stands by.

So the old agent stops only once the new one's image is on the node and its flags have been accepted.
Both hold the node's ports meanwhile, and both answer its health checks.
"""

import fcntl
import logging
import os
import socketserver
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

from control.agent.health.predecessor import write_report_for_predecessor
from control.agent.http.ports import ServedPorts
from control.agent.http.server import Response
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import Options
from control.defaults import HANDOVER_FILE, POD_START_FILE, PROBE_SOCKET
from control.state_dir import AgentRunsError, lock_state_dir, open_in_state_dir
from dataplane.errors import DataplaneError
from dataplane.files import write_atomically
from dataplane.limits import Limits
from dataplane.serving import PrivateServer, RequestError, Slots

log = logging.getLogger(__name__)

_WAITING_SECONDS = 0.01
_FETCHING_SECONDS = 0.2
_WATCHING_SECONDS = 1.0  # the node is served meanwhile
_SUCCESSOR_SECONDS = 2.0
# How long a stopping agent waits for its replacement, which the DaemonSet creates as soon as the deletion
# begins. It is less than the pod's grace period.
REPLACEMENT_SECONDS = 15.0


class Handover:
    """Decides which of the node's agents runs it.

    Each agent locks one byte of a shared file, at the offset of its pod's start time. A lock at a higher
    offset shows a younger agent, and a dead agent's lock is gone.
    """

    def __init__(
        self, options: Options, pod_dir: Path, ports: ServedPorts, stopping: threading.Event
    ) -> None:
        self._options, self._ports, self._stopping = options, ports, stopping
        self._respond: Callable[[str], Response] = self._respond_while_waiting
        self.shares_ports = self._has_announced = False
        try:
            self._pod_start = _pod_start_time(pod_dir)
            self._file = open_in_state_dir(options.state_dir, HANDOVER_FILE)
            _ProbeServer(pod_dir / PROBE_SOCKET, lambda path: self._respond(path), options.limits)
        except (OSError, ValueError) as error:
            raise FlagError(f"--pod-dir: cannot use {pod_dir}: {error}") from None

    def has_successor(self) -> bool:
        self._reopen_if_removed()
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 0, self._pod_start + 1)
        except BlockingIOError:
            return True
        fcntl.lockf(self._file, fcntl.LOCK_UN, 0, self._pod_start + 1)
        return False

    def wait_for_turn(self) -> BinaryIO | None:
        """Wait for the state folder's lock and return it, or None if the agent is told to stop first."""
        if not (self.has_successor() or self._ports.stand_by()):
            if lock := self._try_lock():
                return lock
            write_report_for_predecessor(self._options, self._stopping)
        if not self._stopping.is_set():
            self._announce()
        logged, next_fetch = "", 0.0
        while not self._stopping.is_set():
            is_superseded = self.has_successor()
            if not is_superseded and (lock := self._try_lock()):
                return lock
            if time.monotonic() >= next_fetch:
                self._ports.stand_by(self.has_successor)
                next_fetch = time.monotonic() + _FETCHING_SECONDS
            if is_superseded:
                state, pause = "standing by while a newer pod's agent runs this node", _FETCHING_SECONDS
            else:
                state, pause = "waiting for the running agent to hand this node over", _WAITING_SECONDS
            if state != logged:
                log.info("%s", logged := state)
            self._stopping.wait(pause)
        return None

    def take_charge(self, respond: Callable[[str], Response], step_down: Callable[[], None]) -> None:
        """Run the node until stopped or superseded. `step_down` is called once the ports are handed over."""

        def watch() -> None:
            while not (self.has_successor() or self._stopping.wait(_WATCHING_SECONDS)):
                pass
            if self._stopping.is_set():
                log.info("asked to stop; waiting %.0f s at most for another pod's agent", REPLACEMENT_SECONDS)
                self._ports.listeners.await_other_agent(REPLACEMENT_SECONDS)
            else:
                log.info("handing this node over to a newer pod's agent")
                self.shares_ports = self._ports.listeners.await_other_agent(_SUCCESSOR_SECONDS)
            step_down()

        self._announce()
        self._respond = respond
        threading.Thread(target=watch, name="handover", daemon=True).start()

    def _announce(self) -> None:
        """Lock our byte, which makes an older pod's agent step down."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._pod_start)
        self._has_announced = True

    def _reopen_if_removed(self) -> None:
        """Make the file again if it was deleted, since the other agent opens it by its name."""
        if os.fstat(self._file.fileno()).st_nlink:
            return
        with suppress(DataplaneError):  # the folder itself is gone, until the container starts again
            self._file = open_in_state_dir(self._options.state_dir, HANDOVER_FILE)
            if self._has_announced:
                self._announce()

    def _try_lock(self) -> BinaryIO | None:
        with suppress(AgentRunsError):
            return lock_state_dir(self._options.state_dir)
        return None

    def _respond_while_waiting(self, path: str) -> Response:
        # A DaemonSet deletes an old pod that is unready, and would then take a bad release to the next node.
        if path == "/livez" or self.has_successor():
            return Response(HTTPStatus.OK, b"ok\n")
        return Response(HTTPStatus.SERVICE_UNAVAILABLE, b"another agent still runs this node\n")


def _pod_start_time(pod_dir: Path) -> int:
    """When the pod first started. It is saved, so that a restarted container is not taken for a newer pod."""
    path = pod_dir / POD_START_FILE
    if not path.exists():
        write_atomically(path, b"%d" % time.clock_gettime_ns(time.CLOCK_BOOTTIME), 0o600)
    return int(path.read_bytes())


class _ProbeHandler(socketserver.BaseRequestHandler):
    """Answers the kubelet's probes, which come through deploy/image/bin/probe."""

    server: "_ProbeServer"

    def handle(self) -> None:
        path = self.server.slots.receive(self.request, (b"\n",))
        response = self.server.respond(path.decode(errors="replace").strip())
        self.request.sendall(b"%d\n%s" % (response.status, response.body))


class _ProbeServer(PrivateServer):
    def __init__(self, path: Path, respond: Callable[[str], Response], limits: Limits) -> None:
        self.respond, self.slots = respond, Slots(limits, "http_connections", "probes")
        super().__init__(path, _ProbeHandler)
        self.serve_in_background("probes")

    def refusal(self, error: RequestError) -> bytes:
        return f"{error.status.value}\n{error}\n".encode()
