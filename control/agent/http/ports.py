"""All that the agent serves over TCP, as it passes from one agent to the next."""

import errno
import time
from collections.abc import Callable

from control.agent.health.report import HealthReport
from control.agent.health.servers import HealthServers
from control.agent.http.listeners import BindAddress, Listeners
from control.agent.http.server import Response, WebServer, finish
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import Options
from dataplane.serving import Slots

# An agent that ends without sharing its ports gives up the lock a moment before them.
_METRICS_SECONDS, _HEALTH_SECONDS, _RETRY_SECONDS = 10.0, 0.5, 0.005


class ServedPorts:
    """The health ports and the metrics port.

    An agent that stands by answers health checks. It only holds the metrics port open, so those clients
    wait for the agent that runs the node.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self.listeners = Listeners(options.state_dir, options.limits)
        self.health = HealthServers(options.state_dir, self.listeners, options.limits)
        self._metrics: WebServer | None = None

    def stand_by(self, has_successor: Callable[[], bool] = lambda: False) -> bool:
        """Share the running agent's ports. If it offers none, free ours for a successor and return False."""
        is_shared = self.listeners.fetch_shared()
        if not is_shared and has_successor():  # asked only now, since the sharing agent may just have ended
            self.listeners.close_copies()
        self.health.stand_in()
        return is_shared

    def take_charge(self, respond: Callable[[str], Response], inherited: HealthReport) -> WebServer:
        """Serve all ports, once the state folder's lock is held. Returns the server of metrics."""
        self._metrics = self._serve_metrics(respond)
        deadline = self._deadline(_HEALTH_SECONDS)
        while self.health.serve(inherited) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        self.listeners.release_unclaimed()
        self.listeners.share()
        return self._metrics

    def finish(self) -> None:
        """Answer what this process has accepted, and leave the rest to the other agents."""
        self.health.finish()
        if self._metrics:
            finish([self._metrics], self._metrics.slots)

    def _serve_metrics(self, respond: Callable[[str], Response]) -> WebServer:
        deadline = self._deadline(_METRICS_SECONDS)
        while True:
            try:
                listener = self.listeners.claim(BindAddress.of(*self._options.metrics_bind_address))
                slots = Slots(self._options.limits, "http_connections", "clients of /metrics")
                return WebServer(listener, respond, slots)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or time.monotonic() >= deadline:
                    raise FlagError(f"--metrics-bind-address: cannot listen: {error.strerror}") from None
            time.sleep(_RETRY_SECONDS)

    def _deadline(self, seconds: float) -> float:
        return time.monotonic() + (seconds if self._options.pod_dir else 0)
