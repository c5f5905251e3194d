"""Runs one watch per kind, and joins them into one stream of changes."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import cast

from control.model.objects import Changes, Node, Object, ObjectKey
from control.sources.api.credentials import Credentials
from control.sources.api.events import node_warning, publish
from control.sources.api.own_node import KeyPublisher, NetworkCondition
from control.sources.api.policy_events import PolicyEvents
from control.sources.api.timing import ApiSettings
from control.sources.api.watch import ResourceWatch
from control.sources.resources import Resource, needed_resources
from control.sources.source import Deliver
from dataplane.problems import Problems

log = logging.getLogger(__name__)


class ApiSource:
    """The source that follows an API server.

    Without `kubeconfig` it uses the pod's ServiceAccount. `api_server` replaces the server's address.

    Without `policies` or `services` it watches nothing that only those need. `node_name` is the agent's own
    Node.
    """

    def __init__(
        self,
        kubeconfig: Path | None,
        api_server: str | None,
        settings: ApiSettings | None = None,
        *,
        policies: bool = True,
        services: bool = True,
        kubelet_server: str | None = None,
        node_name: str = "",
    ) -> None:
        settings = settings or ApiSettings()
        self.credentials = credentials = Credentials(kubeconfig, api_server, kubelet_server)
        self._problems = Problems(log)
        self._watches = {
            resource: ResourceWatch(
                resource, credentials, settings, self._problems, partial(self._take, resource)
            )
            for resource in needed_resources(policies=policies, services=services)
        }
        self._own_key = ObjectKey(Node, "", node_name)
        self._condition = NetworkCondition(node_name, credentials, settings, self._problems)
        self.key_publisher = KeyPublisher(node_name, credentials, settings, self._problems)
        self.policy_events = PolicyEvents(node_name, credentials, self._node_names)
        self._lock = threading.RLock()
        self._deliver: Deliver | None = None
        self._unlisted = {resource for resource in self._watches if resource.essential}
        self._awaited = set(self._watches)
        self._on_complete: Callable[[], None] = lambda: None
        self._held_back: dict[ObjectKey, Object | None] = {}

    def start(self, deliver: Deliver, on_complete: Callable[[], None]) -> None:
        self._deliver, self._on_complete = deliver, on_complete
        self.credentials.reachability.start()
        self._start_watches(essential=True)

    def stop(self) -> None:
        """Stop all delivery. This does not wait for a thread that is still connecting."""
        with self._lock:
            self._deliver = None
        for watch in self._watches.values():
            watch.stop()
        self._condition.stop()
        self.key_publisher.stop()
        self.policy_events.stop()
        self.credentials.reachability.stop()

    def serves(self, kind: type[Object]) -> bool:
        return any(watch.is_served for resource, watch in self._watches.items() if resource.kind is kind)

    def problems(self) -> list[str]:
        return self._problems.lines()

    def warn_about_node(self, node_name: str, reason: str, message: str) -> None:
        """Record an Event, from a thread of its own."""
        arguments = (self.credentials, node_warning(node_name, reason, message))
        threading.Thread(target=publish, args=arguments, name="event", daemon=True).start()

    def announce_network(self, *, needs_cloud_route: bool = False) -> None:
        """From now on, keep the Node's NetworkUnavailable false, from a thread of its own."""
        self._condition.keep_false(needs_cloud_route=needs_cloud_route)

    def _node_names(self) -> list[str]:
        nodes = next(watch for resource, watch in self._watches.items() if resource.kind is Node)
        return [key.name for key in nodes.known_keys()]

    def _start_watches(self, *, essential: bool) -> None:
        for resource, watch in self._watches.items():
            if resource.essential == essential:
                threading.Thread(target=watch.run, name=f"watch-{resource.plural}", daemon=True).start()

    def _take(self, resource: Resource, changes: Changes) -> None:
        """Pass a watch's changes on. They are held back until every essential kind has been listed."""
        with self._lock:
            if self._deliver is None:
                return
            if self._own_key in changes:
                for writer in (self._condition, self.key_publisher):
                    writer.observe(cast(Node | None, changes[self._own_key]))
            if self._unlisted:
                self._held_back.update(changes)
                self._unlisted.discard(resource)
                if not self._unlisted:
                    everything, self._held_back = self._held_back, {}
                    self._deliver({key: item for key, item in everything.items() if item is not None})
                    self._start_watches(essential=False)  # only now, so that their lists slow nothing
            elif changes:
                self._deliver(changes)
            if resource in self._awaited:
                self._awaited.remove(resource)
                if not self._awaited:
                    self._on_complete()
