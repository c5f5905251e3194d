"""Opening what the flags name. A fault in it stops the agent before anything has changed."""

import logging
import os
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from control.agent.masquerade import NonMasqueradeCidrs
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import Options
from control.defaults import KUBELET_SERVER_FILE, MANIFESTS_FILE
from control.model.objects import ObjectKey
from control.model.policy.policies import Policy
from control.sources.api.reachability import ApiReachability
from control.sources.source import Source
from dataplane.errors import DataplaneError
from dataplane.problems import Problems

if TYPE_CHECKING:
    pass

log = logging.getLogger(__name__)


class Origin(NamedTuple):
    """The source of objects, how it fares, and how to tell the cluster. The defaults are for files."""

    source: Source
    is_stalled: Callable[[], bool]
    reach: "ApiReachability | None" = None
    announce_fallback: Callable[[str], None] = lambda message: None
    announce_serving: Callable[[], None] = lambda: None
    announce_faults: Callable[[Mapping[ObjectKey, Policy]], None] = lambda faulty: None


class Inputs(NamedTuple):
    problems: Problems
    exemptions: NonMasqueradeCidrs
    origin: Origin


def open_inputs(options: Options) -> Inputs:
    problems = Problems(log)
    _require_uplinks(options)
    inputs = Inputs(problems, NonMasqueradeCidrs(options, problems), _open_origin(options))
    if os.geteuid() != 0:
        raise DataplaneError("the agent changes the node's network, so it must run as root")
    return inputs


def _open_origin(options: Options) -> Origin:
    # Imported here, since each brings libraries that the other does not need.
    try:
        if options.manifests:
            from control.sources.manifests.source import ManifestSource

            files = ManifestSource(
                options.manifests, options.limits, memory=options.state_dir / MANIFESTS_FILE
            )
            return Origin(files, lambda: bool(files.problems()))
        from control.sources.api.source import ApiSource

        api = ApiSource(
            options.kubeconfig,
            options.api_server,
            policies=options.network_policy != "off",
            services=options.services,
            kubelet_server=_kubelet_server(options),
            node_name=options.node_name,
        )
    except DataplaneError as error:
        raise FlagError(str(error)) from None
    return Origin(
        api,
        api.credentials.reachability.is_stalled,
        api.credentials.reachability,
        partial(api.warn_about_node, options.node_name, "EBPFUnavailable"),
        partial(api.announce_network, needs_cloud_route=options.routing == "native"),
        api.policy_events.announce,
    )


def _kubelet_server(options: Options) -> str | None:
    """What the pod's init container has found."""
    found = options.pod_dir and options.pod_dir / KUBELET_SERVER_FILE
    return found.read_text() if found and found.exists() else None


def _require_uplinks(options: Options) -> None:
    present = [name for _, name in socket.if_nameindex()]
    for name in options.uplink:
        if name not in present:
            raise FlagError(f"--uplink: this node has no link {name!r}")
