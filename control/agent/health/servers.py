"""Answering load balancers, from the process's start to its end, whichever agent runs the node."""

import socket
import threading
import time
from functools import partial
from http import HTTPStatus
from pathlib import Path

from msgspec.structs import replace

from control.agent.health.answers import node_answer, service_answer
from control.agent.health.progress import Progress
from control.agent.health.report import CheckedPort, HealthReport, ReportFile
from control.agent.http.listeners import BindAddress, Listeners
from control.agent.http.server import Response, WebServer, finish
from dataplane.limits import Limits
from dataplane.serving import Slots

_SAVING_SECONDS = 2.0
_UNKNOWN = Response(HTTPStatus.SERVICE_UNAVAILABLE, b"this port is being closed\n")


class HealthServers:
    """The servers of the health ports.

    The agent that runs the node answers for itself, and any other answers what that one has last saved.
    Both accept on the same sockets, so either may go at any moment.
    """

    def __init__(self, state_dir: Path, listeners: Listeners, limits: Limits) -> None:
        self.progress = Progress()
        self._listeners, self._file = listeners, ReportFile(state_dir)
        self._slots = Slots(limits, "http_connections", "health checks")
        self._servers: dict[BindAddress, WebServer] = {}
        self._own: HealthReport | None = None
        self._writing = threading.Lock()

    def last_report(self) -> HealthReport:
        found = self._current()
        return found[0] if found else HealthReport()

    def stand_in(self) -> None:
        """Answer the saved report on the sockets that the running agent has shared."""
        wanted = {check.address: self._listeners.held(check.address) for check in self.last_report().checks}
        for address, server in list(self._servers.items()):
            if wanted.get(address) is not server.socket:
                self._servers.pop(address).stop_accepting()
        for address, listener in wanted.items():
            if listener:
                self._start_server(address, listener)

    def serve(self, report: HealthReport) -> dict[CheckedPort, OSError]:
        """Answer this report as the agent that runs the node. Returns the ports that cannot be bound."""
        is_first, failures = self._own is None, {}
        wanted = {check.address for check in report.checks}
        for address, server in list(self._servers.items()):
            if address not in wanted or self._listeners.held(address) is not server.socket:
                self._servers.pop(address).stop_accepting()
                if self._listeners.held(address):
                    self._listeners.release(address)
        self._own = report
        for check in report.checks:
            try:
                self._start_server(check.address, self._listeners.claim(check.address))
            except OSError as error:
                failures[check] = error
        self._own = replace(report, checks=tuple(each for each in report.checks if each not in failures))
        self._save_report()
        if is_first:
            threading.Thread(target=self._keep_saving_report, name="health", daemon=True).start()
        return failures

    def finish(self) -> None:
        if self._own:
            self._save_report()  # someone may just have removed the file
        finish(list(self._servers.values()), self._slots)

    def _keep_saving_report(self) -> None:
        while True:
            time.sleep(_SAVING_SECONDS)
            self._save_report()

    def _save_report(self) -> None:
        with self._writing:
            if found := self._current():
                self._file.keep(found[0])

    def _current(self) -> tuple[HealthReport, float] | None:
        if (own := self._own) is None:
            return self._file.read()
        is_stalled = own.is_stalled or self.progress.is_stalled
        return replace(own, is_stalled=is_stalled), self.progress.last_done or time.time()

    def _start_server(self, address: BindAddress, listener: socket.socket) -> None:
        if address not in self._servers:
            self._servers[address] = WebServer(listener, partial(self._answer, address), self._slots)

    def _answer(self, address: BindAddress, path: str) -> Response:
        report, updated = self._current() or (HealthReport(), 0.0)
        check = next((each for each in report.checks if each.address == address), None)
        if check is None:  # a request may outlast its Service
            return _UNKNOWN
        if check.service is None:
            return node_answer(path, report, updated)
        return service_answer(check.service, check.local_endpoints, report)
