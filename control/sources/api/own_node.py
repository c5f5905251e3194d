"""Writes the two things that the agent keeps on its own Node: a condition, and its public key."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from contextlib import closing
from typing import Any

import msgspec

from control.model.objects import NETWORK_UNAVAILABLE, Node, NodeAnnotations
from control.sources.api.connection import ApiConnection
from control.sources.api.credentials import Credentials
from control.sources.api.errors import ApiError
from control.sources.api.events import timestamp
from control.sources.api.timing import ApiSettings, Backoff
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_AWAITS_CLOUD_ROUTE = "NoRouteCreated"  # the reason that the cloud's route controller gives

Patch = dict[str, Any]


class _NodeWriter(ABC):
    """A thread that patches the Node whenever the watch shows that it is not as wanted."""

    done: str
    failure: str

    def __init__(
        self, node_name: str, credentials: Credentials, settings: ApiSettings, problems: Problems
    ) -> None:
        self._node_name = node_name
        self._credentials, self._settings, self._problems = credentials, settings, problems
        self._node: Node | None = None
        self._changed, self._stopped = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="own-node", daemon=True)

    def observe(self, node: Node | None) -> None:
        """Note the latest version of the Node."""
        self._node = node
        self._changed.set()

    def stop(self) -> None:
        self._stopped.set()
        self._changed.set()

    def _wake(self) -> None:
        self._changed.set()
        if self._thread.ident is None:
            self._thread.start()

    @abstractmethod
    def _patch_for(self, node: Node) -> Patch | None: ...

    def _run(self) -> None:
        """The pauses keep a fight with another writer slow."""
        backoff = Backoff(self._settings.first_write_pause, self._settings.longest_write_pause)
        while not self._stopped.is_set():
            if (node := self._node) and (patch := self._patch_for(node)):
                asked_pause = self._write(patch)
                self._stopped.wait(asked_pause + backoff.next_pause())
                continue
            self._problems.clear(self)
            idle_since = time.monotonic()
            self._changed.wait()
            self._changed.clear()
            if time.monotonic() - idle_since > self._settings.longest_write_pause:
                backoff.reset()

    def _write(self, patch: Patch) -> float:
        """Patch the Node, and return the pause that the server has asked for."""
        try:
            with closing(
                ApiConnection(self._credentials.current(), self._settings.read_timeout)
            ) as connection:
                connection.patch(f"/api/v1/nodes/{self._node_name}/status", patch)
        except ApiError as error:
            self._problems.set(self, f"{self.failure}: {error}")
            return error.retry_after
        self._problems.clear(self)
        log.info("%s", self.done)
        return 0


class NetworkCondition(_NodeWriter):
    """Clears the condition NetworkUnavailable, which keeps pods off the node while it is true.

    A Node without the condition, or without a pod CIDR, is not written to.
    """

    done = f"set the Node's condition {NETWORK_UNAVAILABLE} to False"
    failure = f"cannot set {NETWORK_UNAVAILABLE} to False, so this Node gets no new pods"
    _needs_cloud_route = False

    def keep_false(self, *, needs_cloud_route: bool = False) -> None:
        self._needs_cloud_route = needs_cloud_route
        self._wake()

    def _patch_for(self, node: Node) -> Patch | None:
        found = node.status.network_unavailable if node.spec.pod_cidrs or node.spec.pod_cidr else None
        if found is None or (self._needs_cloud_route and found.reason == _AWAITS_CLOUD_ROUTE):
            return None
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


class KeyPublisher(_NodeWriter):
    """Keeps the annotations of encryption as the agent wants them. A field that is None is removed."""

    done = "updated the Node's annotations of encryption"
    failure = "cannot update the WireGuard key on this Node, where other nodes look for it"
    _wanted = NodeAnnotations()

    def publish(self, annotations: NodeAnnotations) -> None:
        self._wanted = annotations
        self._wake()

    def _patch_for(self, node: Node) -> Patch | None:
        if (node.metadata.annotations or NodeAnnotations()) == (wanted := self._wanted):
            return None
        return {"metadata": {"annotations": msgspec.to_builtins(wanted)}}
