"""Keeping the way to the API server open, whatever Services an earlier agent left in the kernel."""

import logging
import socket

from control.agent.outage.saved_endpoints import SavedApiEndpoints
from control.agent.startup.options import Options
from control.leftovers import withdraw_frontends
from control.model.cluster import Cluster, Delta
from control.sources.api.reachability import ApiReachability
from dataplane.backend import Backend
from dataplane.errors import DataplaneError
from dataplane.problems import Problems
from dataplane.state import Endpoint, FrontendKey

log = logging.getLogger(__name__)

_PROBE_SECONDS = 0.3  # the loop waits


class ApiAccess:
    """Keeps Services from cutting the agent off from the API server. It runs on the loop.

    It tells the model where the source dials, and the source which servers the model knows. `reachability`
    is None if the objects come from files.
    """

    def __init__(
        self, options: Options, cluster: Cluster, reachability: ApiReachability | None, problems: Problems
    ) -> None:
        self._cluster, self._reachability, self._problems = cluster, reachability, problems
        self._bpffs_dir = options.bpffs_dir
        self._saved = SavedApiEndpoints(options.state_dir)
        self._withdrawn: frozenset[FrontendKey] = frozenset()
        if options.services:
            cluster.restore_api_exposures(self._saved.recall())
        if reachability:
            reachability.fallbacks = cluster.api_guard.servers

    def remember(self) -> None:
        """Save the API Service's endpoints and offer them to the source, after a change of the model."""
        self._saved.keep(self._cluster.api_exposures)
        if self._reachability:
            self._reachability.fallbacks = self._cluster.api_guard.servers

    def follow(self) -> Delta:
        """Tell the model where the source dials, and whether that works."""
        if (reachability := self._reachability) is None:
            return Delta()
        return self._cluster.set_api_access(
            reachability.addresses, is_cut_off=reachability.should_bypass_services
        )

    def unblock(self, backend: Backend | None) -> None:
        """Remove a Service that an earlier agent left at the API server's address, if it cuts this one off.

        This is for the time before a backend has taken over. Afterwards the model keeps that address free.
        """
        guard = self._cluster.api_guard
        # Without the API's own Service, the address that is dialled might be that, and needed.
        if not (guard.is_cut_off and guard.cluster_ips):
            self._problems.clear(self)
            return
        if not (
            keys := frozenset(filter(self._can_do_without, guard.keys - guard.cluster_ips - self._withdrawn))
        ):
            return
        try:
            for key in withdraw_frontends(keys, self._bpffs_dir):
                log.warning("removed the Service at %s, which is the API server's address", key)
            if backend:  # it may have adopted them
                backend.update_frontends(dict.fromkeys(keys))
        except (DataplaneError, OSError) as error:
            self._problems.set(self, f"cannot look for a Service at the API server's address: {error}")
        else:
            self._withdrawn |= keys
            self._problems.clear(self)

    def _can_do_without(self, key: FrontendKey) -> bool:
        """Whether the API server stays in reach without this frontend. Only it can bring one back."""
        servers, endpoint = self._cluster.api_guard.servers, Endpoint(key.address, key.port)
        if endpoint in servers or (self._reachability and self._reachability.may_use_fallbacks):
            return True
        # If every server accepts connections, an address that refuses them does not lead to the servers.
        if not servers or any(map(_connect_error, servers)):
            return False
        error = _connect_error(endpoint)
        return error is not None and not isinstance(error, TimeoutError)


def _connect_error(endpoint: Endpoint) -> OSError | None:
    try:
        socket.create_connection((str(endpoint.address), endpoint.port), _PROBE_SECONDS).close()
    except OSError as error:
        return error
    return None
