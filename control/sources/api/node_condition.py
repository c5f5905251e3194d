"""Clears the Node's condition NetworkUnavailable, which keeps pods off the node while it is true."""

import logging
import threading
import time
from contextlib import closing
from typing import Any

from control.model.objects import NETWORK_UNAVAILABLE, Node, NodeCondition
from control.sources.api.connection import ApiConnection
from control.sources.api.credentials import Credentials
from control.sources.api.errors import ApiError
from control.sources.api.events import timestamp
from control.sources.api.timing import ApiSettings, Backoff
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_AWAITS_CLOUD_ROUTE = "NoRouteCreated"  # the reason that the cloud's route controller gives


class NetworkCondition:
    """Sets the condition to false whenever the watch shows it true. A Node without it is not written to."""

    def __init__(
        self, node_name: str, credentials: Credentials, settings: ApiSettings, problems: Problems
    ) -> None:
        self._node_name = node_name
        self._credentials, self._settings, self._problems = credentials, settings, problems
        self._condition: NodeCondition | None = None
        self._changed, self._stopped = threading.Event(), threading.Event()

    def observe(self, node: Node | None) -> None:
        """Note the latest version of the Node. Until it has a pod CIDR, its condition is left alone."""
        is_served = node and (node.spec.pod_cidrs or node.spec.pod_cidr)
        self._condition = node.status.network_unavailable if node and is_served else None
        self._changed.set()

    def keep_false(self, *, needs_cloud_route: bool) -> None:
        """Clear the condition until `stop` is called. The pauses keep a fight with another writer slow."""
        backoff = Backoff(self._settings.first_write_pause, self._settings.longest_write_pause)
        while not self._stopped.is_set():
            condition = self._condition
            if condition and not (needs_cloud_route and condition.reason == _AWAITS_CLOUD_ROUTE):
                asked_pause = self._write()
                self._stopped.wait(asked_pause + backoff.next_pause())
                continue
            self._problems.clear(NETWORK_UNAVAILABLE)
            idle_since = time.monotonic()
            self._changed.wait()
            self._changed.clear()
            if time.monotonic() - idle_since > self._settings.longest_write_pause:
                backoff.reset()

    def stop(self) -> None:
        self._stopped.set()
        self._changed.set()

    def _write(self) -> float:
        """Patch the Node, and return the pause that the server has asked for."""
        try:
            with closing(
                ApiConnection(self._credentials.current(), self._settings.read_timeout)
            ) as connection:
                connection.patch(f"/api/v1/nodes/{self._node_name}/status", _patch())
        except ApiError as error:
            message = f"cannot set {NETWORK_UNAVAILABLE} to False, so this Node gets no new pods: {error}"
            self._problems.set(NETWORK_UNAVAILABLE, message)
            return error.retry_after
        self._problems.clear(NETWORK_UNAVAILABLE)
        log.info("set the Node's condition %s to False", NETWORK_UNAVAILABLE)
        return 0


def _patch() -> dict[str, Any]:
    now = timestamp()
    condition = {
        "type": NETWORK_UNAVAILABLE,
        "status": "False",
        "reason": "DataplaneAgentIsUp",
        "message": "dataplane-agent serves pods on this node",
        "lastHeartbeatTime": now,
        "lastTransitionTime": now,
    }
    return {"status": {"conditions": [condition]}}
