"""Sends HTTP requests to the API server, and returns the answers undecoded."""

import logging
import random
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

import msgspec
import urllib3
from kubernetes.client.rest import RESTClientObject

from control.sources.api.credentials import Access
from control.sources.api.errors import ApiError, error_from_status, root_cause

log = logging.getLogger(__name__)

_CONNECT_SECONDS, _FALLBACK_CONNECT_SECONDS = 10, 2
_READ_BYTES = 1 << 16
_FAILURES = (urllib3.exceptions.HTTPError, OSError)
# The kernel notices within 30 s that the other end has vanished.
_SOCKET_OPTIONS = [
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]

Query = Mapping[str, str | int]


class _Body(NamedTuple):
    method: str
    content_type: str
    item: object


class ApiConnection:
    """A connection to the API server. A read gives up after `read_timeout` seconds without a byte.

    It belongs to one thread, but any may call `interrupt`.
    """

    def __init__(self, access: Access, read_timeout: float) -> None:
        self._access = access
        self._read_timeout = read_timeout
        self._pool: urllib3.PoolManager = RESTClientObject(access.configuration).pool_manager
        self._pool.connection_pool_kw["socket_options"] = _SOCKET_OPTIONS
        self._response: urllib3.BaseHTTPResponse | None = None
        self._url = access.url

    def get(self, path: str, query: Query) -> bytes:
        with self._request(path, query, encoding="gzip") as response:
            content = response.read()
        self._access.reachability.note_progress()
        return content

    def create(self, path: str, item: object) -> None:
        self._write(path, _Body("POST", "application/json", item))

    def patch(self, path: str, changes: object) -> None:
        """Send a strategic merge patch, which keeps others' entries in lists such as a Node's conditions."""
        self._write(path, _Body("PATCH", "application/strategic-merge-patch+json", changes))

    def delete(self, path: str, uid: str) -> None:
        """Delete the object with this UID, and not a later one of the same name."""
        self._write(path, _Body("DELETE", "application/json", {"preconditions": {"uid": uid}}))

    @contextmanager
    def stream(self, path: str, query: Query, extra_timeout: float = 0) -> Iterator[Iterator[list[bytes]]]:
        """Give the answer's lines, in batches as they arrive, until it ends or a read times out.

        `extra_timeout` is added to the read timeout.
        """
        with self._request(path, query, encoding="identity", extra_timeout=extra_timeout) as response:
            yield _lines_of(response)

    def interrupt(self) -> None:
        if response := self._response:
            with suppress(OSError, RuntimeError, ValueError):  # it has ended by itself
                response.shutdown()

    def close(self) -> None:
        self._pool.clear()

    def _write(self, path: str, body: _Body) -> None:
        with self._request(path, {}, encoding="identity", body=body) as response:
            response.read()

    @contextmanager
    def _request(
        self, path: str, query: Query, encoding: str, body: _Body | None = None, extra_timeout: float = 0
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        headers = {"Accept": "application/json", "Accept-Encoding": encoding, "User-Agent": "dataplane-agent"}
        if body:
            headers["Content-Type"] = body.content_type
        try:
            with self._open(
                body.method if body else "GET",
                f"{path}?{urlencode(query)}",
                self._read_timeout + extra_timeout,
                headers=headers | self._access.headers,
                body=msgspec.json.encode(body.item) if body else None,
            ) as response:
                self._response = response
                self._access.reachability.note_answer()
                is_known = response.status != HTTPStatus.UNAUTHORIZED
                self._access.report(is_known and self._url == self._access.url)
                if response.status not in (HTTPStatus.OK, HTTPStatus.CREATED):
                    raise error_from_status(
                        response.read(_READ_BYTES), response.status, _retry_after(response)
                    )
                yield response
        except _FAILURES as error:
            self._access.report(False)
            self._access.reachability.note_failure()
            raise ApiError(root_cause(error)) from None

    def _open(
        self, method: str, target: str, read_seconds: float, headers: dict[str, str], body: bytes | None
    ) -> urllib3.BaseHTTPResponse:
        """Send a request to the URL, or else to a fallback address, which later requests then keep to."""
        options: dict[str, Any] = {"body": body, "retries": False, "preload_content": False}
        parts = urlsplit(self._access.url)

        def send(url: str, connect_seconds: float) -> urllib3.BaseHTTPResponse:
            timeout = urllib3.Timeout(connect=min(self._read_timeout, connect_seconds), read=read_seconds)
            host = {} if url == self._access.url else {"Host": parts.netloc}
            return self._pool.request(
                method, url + target, headers=headers | host, timeout=timeout, **options
            )

        try:
            return send(self._url, _CONNECT_SECONDS)
        except _FAILURES as error:
            if fallback := self._choose_fallback():
                self._pool.connection_pool_kw.setdefault("server_hostname", parts.hostname)
                url = parts._replace(netloc=fallback).geturl()
                with suppress(*_FAILURES):
                    response = send(url, _FALLBACK_CONNECT_SECONDS)
                    log.info("reached the API server at %s, since %s: %s", url, self._url, root_cause(error))
                    self._url = url
                    return response
            raise

    def _choose_fallback(self) -> str | None:
        if not self._access.may_use_fallbacks:
            return None
        parts = urlsplit(self._url)
        others = [
            fallback for fallback in map(str, self._access.reachability.fallbacks) if fallback != parts.netloc
        ]
        return random.choice(others) if others else None


def _retry_after(response: urllib3.BaseHTTPResponse) -> float:
    """Return the Retry-After header in seconds. It may hold seconds or a date."""
    try:
        return urllib3.Retry().get_retry_after(response) or 0
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0


def _lines_of(response: urllib3.BaseHTTPResponse) -> Iterator[list[bytes]]:
    unfinished = b""
    # A timeout is no fault, since a server need not send bookmarks. The next request shows if it is down.
    with suppress(urllib3.exceptions.ReadTimeoutError):
        while chunk := response.read1(_READ_BYTES):
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            yield [line for line in lines if line]
