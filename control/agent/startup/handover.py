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

from control.agent.health.forecast import write_forecast
from control.agent.http.ports import ServedPorts
from control.agent.http.server import Response
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import Options
from control.defaults import BIRTH_FILE, HANDOVER_FILE, PROBE_SOCKET
from control.state_dir import AgentRunsError, lock_state_dir, open_in_state_dir
from dataplane.errors import DataplaneError
from dataplane.files import write_atomically
from dataplane.limits import Limits
from dataplane.serving import PrivateServer, RequestError, Slots

log = logging.getLogger(__name__)

_WAITING_SECONDS = 0.01
_BORROWING_SECONDS = 0.2
_WATCHING_SECONDS = 1.0  # the node is served meanwhile
_BORROWER_SECONDS = 2.0
# The DaemonSet replaces a pod as soon as its deletion begins. Less than the pod's grace period.
REPLACEMENT_SECONDS = 15.0


class Handover:
    """Each agent locks one byte of a shared file, at its pod's time of birth. A dead one's lock is gone."""

    def __init__(
        self, options: Options, pod_dir: Path, ports: ServedPorts, stopping: threading.Event
    ) -> None:
        self._options, self._ports, self._stopping = options, ports, stopping
        self._respond: Callable[[str], Response] = self._respond_while_waiting
        self.shares_ports = self._has_announced = False
        try:
            self._birth = _birth_of(pod_dir)
            self._file = open_in_state_dir(options.state_dir, HANDOVER_FILE)
            _ProbeServer(pod_dir / PROBE_SOCKET, lambda path: self._respond(path), options.limits)
        except (OSError, ValueError) as error:
            raise FlagError(f"--pod-dir: cannot use {pod_dir}: {error}") from None

    def has_successor(self) -> bool:
        self._reopen_if_removed()
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 0, self._birth + 1)
        except BlockingIOError:
            return True
        fcntl.lockf(self._file, fcntl.LOCK_UN, 0, self._birth + 1)
        return False

    def wait_for_turn(self) -> BinaryIO | None:
        """The state folder's lock, or None if the agent is to stop first."""
        if not (self.has_successor() or self._ports.stand_by()):
            if lock := self._try_lock():
                return lock
            write_forecast(self._options, self._stopping)
        if not self._stopping.is_set():
            self._announce()
        said, next_loan = "", 0.0
        while not self._stopping.is_set():
            is_superseded = self.has_successor()
            if not is_superseded and (lock := self._try_lock()):
                return lock
            if time.monotonic() >= next_loan:
                self._ports.stand_by(self.has_successor)
                next_loan = time.monotonic() + _BORROWING_SECONDS
            if is_superseded:
                news, pause = "standing by while a newer pod's agent runs this node", _BORROWING_SECONDS
            else:
                news, pause = "waiting for the running agent to hand this node over", _WAITING_SECONDS
            if news != said:
                log.info("%s", said := news)
            self._stopping.wait(pause)
        return None

    def take_charge(self, respond: Callable[[str], Response], step_down: Callable[[], None]) -> None:
        """`step_down` is called once another agent holds the ports, or if none comes for them."""

        def watch() -> None:
            while not (self.has_successor() or self._stopping.wait(_WATCHING_SECONDS)):
                pass
            if self._stopping.is_set():
                log.info("asked to stop; waiting %.0f s at most for another pod's agent", REPLACEMENT_SECONDS)
                self._ports.listeners.await_borrower(REPLACEMENT_SECONDS)
            else:
                log.info("handing this node over to a newer pod's agent")
                self.shares_ports = self._ports.listeners.await_borrower(_BORROWER_SECONDS)
            step_down()

        self._announce()
        self._respond = respond
        threading.Thread(target=watch, name="handover", daemon=True).start()

    def _announce(self) -> None:
        """From now on an older pod's agent makes way."""
        fcntl.lockf(self._file, fcntl.LOCK_EX, 1, self._birth)
        self._has_announced = True

    def _reopen_if_removed(self) -> None:
        """The other agent opens the file by its name."""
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


def _birth_of(pod_dir: Path) -> int:
    """Kept, so that a container that restarts does not pass for a newer pod."""
    path = pod_dir / BIRTH_FILE
    if not path.exists():
        write_atomically(path, b"%d" % time.clock_gettime_ns(time.CLOCK_BOOTTIME), 0o600)
    return int(path.read_bytes())


class _ProbeHandler(socketserver.BaseRequestHandler):
    """The other end is deploy/image/bin/probe."""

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
