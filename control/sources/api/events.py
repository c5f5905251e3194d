"""Builds and records Kubernetes Events, which `kubectl describe` shows."""

import logging
import time
from contextlib import closing
from datetime import datetime, timezone
from http import HTTPStatus
from typing import Any

from control.sources.api.connection import ApiConnection
from control.sources.api.credentials import Credentials
from control.sources.api.errors import ApiError
from control.sources.api.timing import Backoff
from dataplane.problems import one_line

log = logging.getLogger(__name__)

_NAMESPACE = "default"  # where the Events of objects without a namespace go
_COMPONENT = "dataplane-agent"
_FIRST_PAUSE, _LONGEST_PAUSE, _READ_TIMEOUT = 0.5, 600, 30
_LONGEST_NAME_PREFIX = 230  # of 253, which leaves room for the suffix


def timestamp() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def node_warning(node_name: str, reason: str, message: str) -> dict[str, Any]:
    # The kubelet gives the name as the uid, and kubectl looks for that.
    node = {"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_name}
    return warning(node, f"{time.time_ns():x}", node_name, reason, message)


def warning(about: dict[str, str], suffix: str, node_name: str, reason: str, message: str) -> dict[str, Any]:
    """Build a Warning Event. `suffix` fixes its name, so that it cannot be recorded twice."""
    now = timestamp()
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {
            "name": f"{about['name'][:_LONGEST_NAME_PREFIX].rstrip('.-')}.{suffix}",
            "namespace": about.get("namespace") or _NAMESPACE,
        },
        "involvedObject": about,
        "type": "Warning",
        "reason": reason,
        "message": one_line(message),
        "source": {"component": _COMPONENT, "host": node_name},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }


def record(credentials: Credentials, event: dict[str, Any]) -> None:
    """Create the Event, unless it exists. Raises ApiError if that fails."""
    try:
        with closing(ApiConnection(credentials.current(), _READ_TIMEOUT)) as connection:
            connection.create(f"/api/v1/namespaces/{event['metadata']['namespace']}/events", event)
    except ApiError as error:
        if error.code != HTTPStatus.CONFLICT:
            raise


def publish(credentials: Credentials, event: dict[str, Any]) -> None:
    """Record the Event, and retry until that succeeds, which may be never."""
    backoff, last_cause = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE), ""
    while True:
        try:
            record(credentials, event)
            return
        except ApiError as error:
            if (cause := one_line(str(error))) != last_cause:
                log.warning("cannot record the Event %s yet: %s", event["reason"], cause)
            last_cause = cause
            time.sleep(error.retry_after + backoff.next_pause())
