"""All that the agent serves over TCP, as it passes from one agent to the next."""

import errno
import time
from collections.abc import Callable

from control.agent.health.report import Report
from control.agent.health.servers import HealthServers
from control.agent.http.listeners import BindAddress, Listeners
from control.agent.http.server import Response, WebServer, finish
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import Options
from dataplane.serving import Slots

# An agent that ends without lending its ports gives up the lock a moment before them.
_METRICS_SECONDS, _HEALTH_SECONDS, _RETRY_SECONDS = 10.0, 0.5, 0.005


class ServedPorts:
    """Any agent answers health checks. The metrics port is only held meanwhile, so its clients wait."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.listeners = Listeners(options.state_dir, options.limits)
        self.health = HealthServers(options.state_dir, self.listeners, options.limits)
        self._metrics: WebServer | None = None

    def stand_by(self, has_successor: Callable[[], bool] = lambda: False) -> bool:
        """Share the running agent's ports. False if it lends none; a successor then needs ours free."""
        is_lent = self.listeners.borrow()
        if not is_lent and has_successor():  # asked only now, since the lender may just have ended
            self.listeners.give_back()
        self.health.stand_in()
        return is_lent

    def take_charge(self, respond: Callable[[str], Response], inherited: Report) -> WebServer:
        """For the holder of the state folder's lock. Returns the server of metrics."""
        self._metrics = self._serve_metrics(respond)
        deadline = self._deadline(_HEALTH_SECONDS)
        while self.health.serve(inherited) and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        self.listeners.release_unclaimed()
        self.listeners.lend()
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
