"""What CNI calls, upkeep and renumbering share: the pods' records, and the ways to change them."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Protocol

from pyroute2 import IPRoute

from dataplane.addresses import Network, gateway_of
from dataplane.cni.ipam import Assignments, Attachment
from dataplane.cni.link_alias import alias_of
from dataplane.cni.previous_cni import PreviousPods
from dataplane.errors import DataplaneError
from dataplane.kernel.links import index_of
from dataplane.node import host_end
from dataplane.node.veth import Lease
from dataplane.problems import printable

log = logging.getLogger(__name__)


class PodProgrammer(Protocol):
    """The part of the agent that puts a pod into the datapath, with its policy and host ports."""

    def add_pod(self, pod: Attachment) -> None:
        """Carry this pod's traffic from now on. Repeating it repairs what is missing."""

    def remove_pod(self, pod: Attachment) -> None:
        """Forget the pod, whose veth may be gone already, and end its flows."""


class NodePods:
    """The pods' records, with the programmer and the netlink socket that carry them out."""

    def __init__(self, assignments: Assignments, programmer: PodProgrammer) -> None:
        self.assignments, self.programmer = assignments, programmer
        self.previous = PreviousPods()

    @cached_property
    def iproute(self) -> IPRoute:
        return IPRoute()  # made on first use, because it belongs to the thread that makes it

    def attachments(self) -> list[Attachment]:
        """The attachments whose ADD has completed."""
        return [attachment for attachment in self.assignments.attachments.values() if attachment.complete]

    def choose_leases(self, cidrs: Collection[Network], metrics: dict[int, int]) -> tuple[Lease, ...]:
        """Choose a free address from each CIDR. A pod of the previous CNI may still hold one."""
        self.previous.scan({attachment.veth.name for attachment in self.assignments.attachments.values()})
        return tuple(
            Lease(
                str(self.assignments.choose(cidr, self.previous.holds)),
                str(gateway_of(cidr)),
                metrics[cidr.version],
            )
            for cidr in cidrs
        )

    def set_alias(self, attachment: Attachment) -> None:
        host_end.set_alias(self.iproute, attachment.veth, alias_of(attachment))


def is_present(attachment: Attachment) -> bool:
    return index_of(attachment.veth.name) == attachment.veth.ifindex


@contextmanager
def logging_failure(action: str) -> Iterator[None]:
    """Log a failure and go on, since one pod's trouble must not stop the work on the others."""
    try:
        yield
    except (DataplaneError, OSError) as error:
        log.warning("could not %s: %s", action, printable(str(error)))


@contextmanager
def unless_vanished(attachment: Attachment) -> Iterator[None]:
    """Ignore a failure if the pod's veth has gone. That can happen at any time; `Pods` releases it."""
    try:
        yield
    except (DataplaneError, OSError):
        if is_present(attachment):
            raise
