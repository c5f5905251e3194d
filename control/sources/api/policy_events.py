"""Reports each faulty policy as an Event, so that its author sees the fault in `kubectl describe`."""

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from control.model.objects import ObjectKey
from control.model.policy.policies import Policy
from control.sources.api.credentials import Credentials
from control.sources.api.errors import ApiError
from control.sources.api.events import record, warning
from control.sources.api.timing import Backoff
from control.sources.resources import RESOURCES
from dataplane.problems import one_line

log = logging.getLogger(__name__)

REPORTERS = 5  # some nodes are down, or run no agent
_REPEAT_SECONDS = 1800  # the server keeps an Event for an hour
_PAUSE_SECONDS, _LONGEST_PAUSE = 0.5, 600
_API_VERSIONS = {resource.kind: resource.api_version for resource in RESOURCES}


def reporters(digest: str, node_names: Sequence[str]) -> set[str]:
    """Choose the nodes that record an Event.

    They are spread over the sorted names, since nodes with neighbouring names often fail together.
    """
    count, first = len(node_names), int(digest, 16)
    return {
        node_names[(first + turn * count // REPORTERS) % count] for turn in range(REPORTERS if count else 0)
    }


class PolicyEvents:
    """The thread that records an Event for each faulty policy, if this node is one of its reporters.

    All reporters give the Event the same name, so the server keeps one. `node_names` lists the cluster's
    nodes.
    """

    def __init__(
        self, node_name: str, credentials: Credentials, node_names: Callable[[], Iterable[str]]
    ) -> None:
        self._node_name, self._credentials, self._node_names = node_name, credentials, node_names
        self._faulty: Mapping[ObjectKey, Policy] = {}
        self._recorded: set[str] = set()
        self._changed, self._stopped = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def announce(self, faulty: Mapping[ObjectKey, Policy]) -> None:
        """Replace the set of faulty policies."""
        self._faulty = faulty
        self._changed.set()
        if faulty and self._thread is None:
            self._thread = threading.Thread(target=self._run, name="policy-events", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._changed.set()

    def _run(self) -> None:
        backoff = Backoff(_PAUSE_SECONDS, _LONGEST_PAUSE)
        while not self._stopped.is_set():
            self._changed.clear()
            if refusal := self._record_all():
                log.warning("cannot record the Event of a faulty policy yet: %s", one_line(str(refusal)))
                self._stopped.wait(refusal.retry_after + backoff.next_pause())
            else:
                backoff.reset()
                self._changed.wait(_REPEAT_SECONDS - time.time() % _REPEAT_SECONDS)

    def _record_all(self) -> ApiError | None:
        """Record the Events that are due, and return the last error. A refusal holds up no other Event."""
        due, refusal = self._due(), None
        self._recorded &= due.keys()
        for digest in due.keys() - self._recorded:
            try:
                record(self._credentials, due[digest])
                self._recorded.add(digest)
            except ApiError as error:
                refusal = error
                if error.is_transient or error.retry_after:
                    break
            if self._stopped.wait(_PAUSE_SECONDS):
                break
        return refusal

    def _due(self) -> dict[str, dict[str, Any]]:
        due, names, period = {}, sorted(self._node_names()), int(time.time() // _REPEAT_SECONDS)
        for key, policy in self._faulty.items():
            # Sorted, since the faults are found in an order that differs between processes.
            message = "; ".join(sorted(each.removeprefix(f"{policy.title}: ") for each in policy.faults))
            digest = hashlib.sha256(ascii((str(key), policy.uid, message, period)).encode()).hexdigest()[:16]
            if self._node_name in reporters(digest, names):
                about = {
                    "apiVersion": _API_VERSIONS[key.kind],
                    "kind": key.kind.__name__,
                    "namespace": key.namespace,
                    "name": key.name,
                    "uid": policy.uid,
                }
                due[digest] = warning(about, digest, self._node_name, "FaultyPolicy", message)
        return due
