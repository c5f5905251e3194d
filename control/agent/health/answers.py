"""kube-proxy's answers to load balancers."""

import json
import time
from datetime import datetime, timezone
from http import HTTPStatus
from typing import Any

from control.agent.health.progress import Progress
from control.agent.web import NOT_FOUND, Response

_JSON = {"Content-Type": "application/json", "X-Content-Type-Options": "nosniff"}


def node_answer(path: str, progress: Progress, is_leaving: bool) -> Response:
    if path not in ("/healthz", "/livez"):
        return NOT_FOUND
    healthy, now = not progress.is_stalled, time.time()
    body: dict[str, Any] = {
        "lastUpdated": _timestamp(progress.last_done or now),
        "currentTime": _timestamp(now),
        "healthy": healthy,
    }
    if path == "/livez":
        return _response(healthy, body)
    return _response(healthy and not is_leaving, {**body, "nodeEligible": not is_leaving})


def service_answer(service: str, local_endpoints: int, progress: Progress) -> Response:
    """`service` is namespace/name."""
    namespace, _, name = service.partition("/")
    healthy = not progress.is_stalled
    body = {
        "service": {"namespace": namespace, "name": name},
        "localEndpoints": local_endpoints,
        "serviceProxyHealthy": healthy,
    }
    weight = {"X-Load-Balancing-Endpoint-Weight": str(local_endpoints)}
    return _response(healthy and local_endpoints > 0, body, weight)


def _response(good: bool, body: dict[str, Any], headers: dict[str, str] | None = None) -> Response:
    status = HTTPStatus.OK if good else HTTPStatus.SERVICE_UNAVAILABLE
    return Response(status, json.dumps(body).encode() + b"\n", {**_JSON, **(headers or {})})


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat().replace("+00:00", "Z")
