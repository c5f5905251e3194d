"""Finds the API server's URL and the agent's credentials, in a kubeconfig or in the pod."""

import logging
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from kubernetes.client import Configuration
from kubernetes.config import ConfigException, incluster_config

from control.sources.api.kubeconfig import authorization, cause_of
from control.sources.api.reachability import ApiReachability
from control.sources.documents import yaml_documents
from dataplane.errors import DataplaneError
from dataplane.limits import Limits
from dataplane.problems import one_line

log = logging.getLogger(__name__)


class Access(NamedTuple):
    """All that one connection needs to reach the API server and to authenticate."""

    configuration: Any
    url: str
    headers: dict[str, str]
    report: Callable[[bool], None]  # whether the server answered, and knew us
    reachability: ApiReachability

    @property
    def may_use_fallbacks(self) -> bool:
        """Whether other addresses may be tried. They get our token, so TLS must verify the server there."""
        is_verified = urlsplit(self.url).scheme == "https" and self.configuration.verify_ssl
        return is_verified and not self.configuration.proxy


class Credentials:
    """Reads the credentials again for every connection, so that rotated ones are picked up.

    A pod's own credentials name the `kubernetes` Service, which may not work until this agent has programmed
    it. So the kubelet's server is tried first. The two are tried in turn until the kubelet's has answered
    once.
    """

    def __init__(
        self, kubeconfig: Path | None, api_server: str | None, kubelet_server: str | None = None
    ) -> None:
        if api_server is not None and not _is_url(api_server):
            raise DataplaneError(f"--api-server: {api_server!r} is not a URL such as https://192.0.2.1:6443")
        self._kubeconfig = kubeconfig
        self._api_server = api_server
        self._kubelet_server = kubelet_server if _is_url(kubelet_server or "") else None
        self._follows_kubelet = self._is_undecided = self.uses_service and self._kubelet_server is not None
        self.reachability = ApiReachability(self._urls)
        self._lock = threading.Lock()
        self._access = self._read()
        self.reachability.may_use_fallbacks = self._access.may_use_fallbacks

    @property
    def url(self) -> str:
        return self._access.url

    @property
    def uses_service(self) -> bool:
        """Whether `url` may be the `kubernetes` Service, which only works once something carries Services."""
        return not (self._kubeconfig or self._api_server)

    def current(self) -> Access:
        with self._lock:
            try:
                self._access = self._read()
                self.reachability.may_use_fallbacks = self._access.may_use_fallbacks
            except DataplaneError as error:  # perhaps in the middle of being replaced
                log.warning("%s; using the credentials read earlier", error)
            return self._access

    def _urls(self) -> set[str]:
        return set(filter(None, (self.url, self._kubelet_server, self._access.configuration.proxy)))

    def _note(self, followed_kubelet: bool, answered: bool) -> None:
        with self._lock:
            if not self._is_undecided:
                return
            if not answered:
                self._follows_kubelet = not followed_kubelet
            elif followed_kubelet:
                self._follows_kubelet, self._is_undecided = True, False

    def _read(self) -> Access:
        server = self._kubelet_server if self._follows_kubelet else self._api_server
        configuration = Configuration()
        configuration.host = ""  # the default is a server on localhost
        try:
            if self._kubeconfig:
                _load_kubeconfig(self._kubeconfig, configuration)
            else:
                self._load_in_cluster(configuration, server)
            headers = authorization(configuration)
            url = (server or configuration.host).rstrip("/")
            if not _is_url(url):
                raise ConfigException(f"the server's address {url!r} is not a URL")
        except Exception as error:  # the client checks no types, so a bad file can raise anything
            raise DataplaneError(one_line(self._explain(error))) from None
        configuration.host = url
        return Access(
            configuration, url, headers, partial(self._note, self._follows_kubelet), self.reachability
        )

    def _load_in_cluster(self, configuration: Any, server: str | None) -> None:
        environment = dict(os.environ)
        if server:  # the loader insists on these two, whose values we then replace
            environment[incluster_config.SERVICE_HOST_ENV_NAME] = "kubernetes"
            environment[incluster_config.SERVICE_PORT_ENV_NAME] = "443"
        incluster_config.InClusterConfigLoader(
            incluster_config.SERVICE_TOKEN_FILENAME,
            incluster_config.SERVICE_CERT_FILENAME,
            try_refresh_token=False,
            environ=environment,
        ).load_and_set(configuration)

    def _explain(self, error: Exception) -> str:
        cause = cause_of(error)
        if not self._kubeconfig:
            return f"no in-cluster credentials ({cause}); outside a pod, give --kubeconfig or --manifests"
        return f"--kubeconfig {self._kubeconfig}: {cause}"


def _load_kubeconfig(path: Path, configuration: Any) -> None:
    # Imported here, since it brings 13 MB of libraries that an agent in a pod has no use for.
    from kubernetes.config.kube_config import load_kube_config

    # The client's own reader has no limits, and would only say "No configuration found".
    list(yaml_documents(path.read_bytes(), Limits(), keys_may_repeat=True))
    load_kube_config(str(path), client_configuration=configuration, persist_config=False)


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
