"""Deletes stranded pods, so that their controllers create them again.

A pod is stranded if its address is no longer in its Node's pod CIDRs. Nothing else would give it another
address: neither the kubelet nor the runtime ever looks again.
"""

import logging
import queue
import threading
from collections.abc import Mapping, Set
from contextlib import closing, suppress
from http import HTTPStatus
from typing import Any

import msgspec

from control.model.addresses import parse_ip
from control.model.names import Name
from control.model.nodes import peer_of
from control.model.objects import Fields, Node, OwnerReference, PodStatus
from control.sources.api.connection import ApiConnection
from control.sources.api.credentials import Credentials
from control.sources.api.errors import ApiError
from control.sources.api.timing import Backoff
from dataplane.addresses import Address, Network
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE, _READ_TIMEOUT = 2, 600, 30

Stranded = Mapping[Name, Set[Address]]  # the addresses that each was given on this machine


class _PodIdentity(Fields, frozen=True):
    name: str
    namespace: str
    uid: str
    deletion_timestamp: Any = None
    owner_references: tuple[OwnerReference, ...] | None = None


class _Pod(Fields, frozen=True):
    metadata: _PodIdentity
    status: PodStatus = PodStatus()


class _Pods(Fields, frozen=True):
    items: tuple[_Pod, ...] | None = None


class _Nodes(Fields, frozen=True):
    items: tuple[Node, ...] | None = None


class StrandedPods:
    """The thread that deletes stranded pods, once the API server confirms that they are stranded."""

    def __init__(self, node_name: str, credentials: Credentials, problems: Problems) -> None:
        self._node_name, self._credentials, self._problems = node_name, credentials, problems
        self._updates: queue.SimpleQueue[Stranded] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="stranded-pods", daemon=True)

    def replace(self, names: Stranded) -> None:
        """Replace the set of pods that seem stranded."""
        self._updates.put(names)
        if self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        backoff, names = Backoff(_FIRST_PAUSE, _LONGEST_PAUSE), self._updates.get()
        while True:
            try:
                refusals = self._delete(names)
            except (ApiError, msgspec.DecodeError, ValueError) as error:
                refusals = [str(error)]
            self._problems.set(
                self, *(f"cannot have stranded pods made again: {each}" for each in refusals[:1])
            )
            with suppress(queue.Empty):
                names = self._updates.get(timeout=backoff.next_pause() if names else None)
                backoff.reset()

    def _delete(self, names: Stranded) -> list[str]:
        """Delete the pods, and return the server's refusals. A refusal holds up no other pod."""
        if not names:
            return []
        with closing(ApiConnection(self._credentials.current(), _READ_TIMEOUT)) as connection:
            nodes = connection.get("/api/v1/nodes", {"fieldSelector": f"metadata.name={self._node_name}"})
            listed = msgspec.json.decode(nodes, type=_Nodes).items or ()
            if not (cidrs := [cidr for node in listed for cidr in peer_of(node).pod_cidrs]):
                return []
            refusals: list[str] = []
            pods = connection.get("/api/v1/pods", {"fieldSelector": f"spec.nodeName={self._node_name}"})
            for pod in msgspec.json.decode(pods, type=_Pods).items or ():
                name = Name(pod.metadata.namespace, pod.metadata.name)
                if name in names and _would_come_back(pod) and _lies_outside(pod, names[name], cidrs):
                    refusals += _delete_pod(connection, name, pod.metadata.uid)
        return refusals


def _would_come_back(pod: _Pod) -> bool:
    """Whether a controller would replace the pod.

    A static pod's controller is its Node, and deleting it would only renew its mirror.
    """
    controllers = (owner.kind for owner in pod.metadata.owner_references or () if owner.controller)
    return next(controllers, "Node") != "Node" and not pod.metadata.deletion_timestamp


def _lies_outside(pod: _Pod, given: Set[Address], cidrs: list[Network]) -> bool:
    """Whether the pod runs with an address that is outside the CIDRs.

    Only an address that was given here counts: under a wrong node name, the Pod may be another of the same
    name.
    """
    addresses = given & {parse_ip(each.ip) for each in pod.status.pod_ips or ()}
    is_running = pod.status.phase not in ("Succeeded", "Failed")
    return is_running and any(all(address not in cidr for cidr in cidrs) for address in addresses)


def _delete_pod(connection: ApiConnection, name: Name, uid: str) -> list[str]:
    try:
        connection.delete(f"/api/v1/namespaces/{name.namespace}/pods/{name.name}", uid)
    except ApiError as error:
        has_gone = error.code in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)
        return [] if has_gone else [str(error)]
    log.warning("deleted pod %s, whose address is not of this Node's pod CIDRs", name)
    return []
