"""The user's way to the API server: reading objects, and running a command in a pod."""

import ssl
import threading
from collections.abc import Sequence
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
import urllib3
import websocket
from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject
from kubernetes.config import load_kube_config
from kubernetes.stream.ws_client import websocket_proxycare

from control.sources.api.errors import error_from_status, root_cause
from control.sources.api.kubeconfig import authorization, cause_of
from dataplane.errors import DataplaneError
from dataplane.problems import one_line

_EXEC_PROTOCOL = "v4.channel.k8s.io"
_RIGHTS = (
    "it takes the rights of the Role dataplane-agent-viewer, and `capture` those of dataplane-agent-capture"
)


class ApiServer:
    """The server of a kubeconfig's context. Any thread may use it. Failures raise DataplaneError."""

    def __init__(self, kubeconfig: Path | None, context: str | None, timeout: float) -> None:
        self._configuration, self._timeout, self._lock = Configuration(), timeout, threading.Lock()
        try:
            if kubeconfig:
                kubeconfig.stat()  # the client would only say "No configuration found"
            load_kube_config(kubeconfig and str(kubeconfig), context, self._configuration)
            self._tls = _tls_context(self._configuration)
        except Exception as error:
            source = f"--kubeconfig {kubeconfig}" if kubeconfig else "cannot use your kubeconfig"
            raise DataplaneError(one_line(f"{source}: {cause_of(error)}")) from None
        self._url = self._configuration.host.rstrip("/")
        self._pool = RESTClientObject(self._configuration).pool_manager

    def list_pods(self, namespace: str, selector: str) -> bytes:
        # Version 0 is served from the API server's cache.
        query = urlencode({"labelSelector": selector, "resourceVersion": "0"})
        status, body = self._get(f"{self._pods_url(namespace)}?{query}")
        if status != HTTPStatus.OK:
            raise DataplaneError(f"cannot list the agents' pods: {_refusal(body, status)}")
        return body

    def read_object(self, path: str) -> dict[str, Any] | None:
        """The object at a path, or None if there is none or the user may not read it."""
        status, body = self._get(self._url + quote(path))
        if status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
            return None
        if status != HTTPStatus.OK:
            raise DataplaneError(f"cannot read {path}: {_refusal(body, status)}")
        return msgspec.json.decode(body, type=dict[str, Any])

    def execute(
        self, namespace: str, pod: str, container: str, command: Sequence[str]
    ) -> websocket.WebSocket:
        """Start a command, and give the WebSocket whose channels are its standard streams."""
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), "true")
        query = urlencode({"container": container, "command": command, **streams}, doseq=True)
        url = f"ws{self._pods_url(namespace).removeprefix('http')}/{pod}/exec?{query}"
        tls = {"context": self._tls}
        if name := self._configuration.tls_server_name:
            tls["server_hostname"] = name
        options = {"header": self._headers(), "subprotocols": [_EXEC_PROTOCOL], "sslopt": tls}
        try:
            options = websocket_proxycare(options, self._configuration, url, None)
            # A redirect would carry the credentials to another server.
            return websocket.create_connection(
                url, self._timeout, redirect_limit=0, suppress_origin=True, **options
            )
        except websocket.WebSocketBadStatusException as error:
            # Without the pod's name, so that nodes with the same fault share a line.
            refusal = _refusal(error.resp_body or b"", error.status_code).replace(f' "{pod}"', "")
            raise DataplaneError(f"cannot enter the agent's pod: {refusal}") from None
        except (websocket.WebSocketException, OSError) as error:
            raise DataplaneError(f"cannot enter the agent's pod: {error}") from None

    def _get(self, url: str) -> tuple[int, bytes]:
        headers = {"Accept": "application/json", "Accept-Encoding": "gzip", **self._headers()}
        try:
            response = self._pool.request("GET", url, headers=headers, timeout=self._timeout, retries=False)
        except (urllib3.exceptions.HTTPError, OSError) as error:
            raise DataplaneError(f"cannot reach the API server at {self._url}: {root_cause(error)}") from None
        return response.status, bytes(response.data)

    def _pods_url(self, namespace: str) -> str:
        return f"{self._url}/api/v1/namespaces/{quote(namespace, '')}/pods"

    def _headers(self) -> dict[str, str]:
        with self._lock:  # a token that has expired is renewed here, and once is enough
            try:
                return {"User-Agent": "kubectl-dataplane", **authorization(self._configuration)}
            except Exception as error:
                raise DataplaneError(one_line(f"cannot renew your credentials: {cause_of(error)}")) from None


def _tls_context(configuration: Any) -> ssl.SSLContext:
    """One context for all pods, since loading certificates costs more than a handshake."""
    context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # which the authorities of older clusters fail
    if not configuration.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if configuration.cert_file:
        context.load_cert_chain(configuration.cert_file, configuration.key_file)
    return context


def _refusal(body: bytes, status: int) -> str:
    text = one_line(str(error_from_status(body, status)))
    return f"{text}; {_RIGHTS}" if status == HTTPStatus.FORBIDDEN else text
