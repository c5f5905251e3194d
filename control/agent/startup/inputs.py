"""Opening what the flags name. A fault in it stops the agent before anything has changed."""

import logging
import os
import socket
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import NamedTuple

from control.agent.masquerade.cidrs import NonMasqueradeCidrs
from control.agent.startup.flag_types import FlagError
from control.agent.startup.options import Options
from control.defaults import KUBELET_SERVER_FILE, MANIFESTS_FILE
from control.model.names import Name
from control.model.objects import NodeAnnotations, ObjectKey
from control.model.policy.policies import Policy
from control.snapshot import ForeignPolicies
from control.sources.api.reachability import ApiReachability
from control.sources.source import Source
from dataplane.addresses import Address
from dataplane.errors import DataplaneError
from dataplane.problems import Problems

log = logging.getLogger(__name__)


class ClusterAccess(NamedTuple):
    """The source of objects, and all else that the agent asks or tells the API server.

    The defaults fit manifest files, where there is nobody to tell.
    """

    source: Source
    is_stalled: Callable[[], bool]
    reachability: ApiReachability | None = None
    announce_fallback: Callable[[str], None] = lambda message: None
    announce_serving: Callable[[], None] = lambda: None
    announce_faults: Callable[[Mapping[ObjectKey, Policy]], None] = lambda faulty: None
    replace_pods: Callable[[Mapping[Name, Set[Address]]], None] = lambda stranded: None
    list_foreign_policies: Callable[[], list[ForeignPolicies]] = list
    publish_key: Callable[[NodeAnnotations], None] | None = None


class Inputs(NamedTuple):
    """What the agent reads, opened before it changes anything."""

    problems: Problems
    non_masquerade: NonMasqueradeCidrs
    access: ClusterAccess


def open_inputs(options: Options) -> Inputs:
    problems = Problems(log)
    _require_uplinks(options)
    inputs = Inputs(problems, NonMasqueradeCidrs(options, problems), _open_cluster(options, problems))
    if os.geteuid() != 0:
        raise DataplaneError("the agent changes the node's network, so it must run as root")
    return inputs


def _open_cluster(options: Options, problems: Problems) -> ClusterAccess:
    # Imported here, since each brings libraries that the other does not need.
    try:
        if options.manifests:
            from control.sources.manifests.source import ManifestSource

            files = ManifestSource(
                options.manifests, options.limits, state_file=options.state_dir / MANIFESTS_FILE
            )
            return ClusterAccess(files, lambda: bool(files.problems()))
        from control.sources.api.foreign_policies import list_foreign_policies
        from control.sources.api.source import ApiSource
        from control.sources.api.stranded_pods import StrandedPods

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
    return ClusterAccess(
        api,
        api.credentials.reachability.is_stalled,
        api.credentials.reachability,
        partial(api.warn_about_node, options.node_name, "EBPFUnavailable"),
        partial(api.announce_network, needs_cloud_route=options.routing == "native"),
        api.policy_events.announce,
        StrandedPods(options.node_name, api.credentials, problems).replace,
        partial(list_foreign_policies, api.credentials),
        api.key_publisher.publish,
    )


def _kubelet_server(options: Options) -> str | None:
    """The API server that the kubelet uses, as the pod's init container found it."""
    found = options.pod_dir and options.pod_dir / KUBELET_SERVER_FILE
    return found.read_text() if found and found.exists() else None


def _require_uplinks(options: Options) -> None:
    present = [name for _, name in socket.if_nameindex()]
    for name in options.uplink:
        if name not in present:
            raise FlagError(f"--uplink: this node has no link {name!r}")
