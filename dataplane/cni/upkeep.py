"""Keeping the veths of running pods right: their routes and aliases, MTUs, GSO limits and MACs."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import closing

from msgspec.structs import replace

from dataplane.cni.ipam import Attachment
from dataplane.cni.link_alias import alias_of
from dataplane.cni.node_pods import NodePods, is_present, logging_failure, unless_vanished
from dataplane.cni.protocol import AttachmentKey
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read
from dataplane.kernel.rtnl_read import GsoLimits
from dataplane.node import host_end
from dataplane.node.host_end import HostEnds
from dataplane.node.pod_end import PodEnd
from dataplane.node.veth import Veth

log = logging.getLogger(__name__)

MINIMUM_MTU = {4: 68, 6: 1280}
# A chained plugin may change the pod's MAC just after ADD, and the node gets no event of that.
MAC_CHECKS_AFTER_ADD = 3
_ROUNDS_BETWEEN_MAC_SCANS = 15  # for later changes, which are rare


class VethUpkeep:
    """Repairs what others change on the veths, and follows what they may change."""

    def __init__(self, node: NodePods) -> None:
        self._node = node
        self._mac_checks_left: dict[AttachmentKey, int] = {}
        self._rounds = itertools.count(1)
        self._gso_limits: GsoLimits | None = None
        self._with_other_limits: set[int] = set()

    def repair(self) -> None:
        """Put back what someone removed from the node's ends of the veths."""
        if not (attachments := self._node.attachments()):
            return
        with logging_failure("repair the pods' veths"):
            ends = HostEnds()
            for attachment in attachments:
                with logging_failure(f"repair {attachment}"), unless_vanished(attachment):
                    if (fault := ends.find_fault(attachment.veth)) and is_present(attachment):
                        host_end.configure_host_end(self._node.iproute, attachment.veth)
                        log.warning("repaired %s: %s", attachment, fault)
                    self.repair_alias(attachment, ends)

    def repair_alias(self, attachment: Attachment, ends: HostEnds) -> None:
        if ends.alias_of(attachment.veth) not in (None, alias_of(attachment)):
            self._node.set_alias(attachment)

    def set_mtus(self, mtu: int, route_mtu: int) -> None:
        for attachment in self._node.attachments():
            if (attachment.veth.mtu, attachment.veth.route_mtu) != (mtu, route_mtu):
                with logging_failure(f"change the MTU of {attachment}"):
                    self._change_mtu(attachment, mtu, route_mtu)

    def _change_mtu(self, attachment: Attachment, mtu: int, route_mtu: int) -> None:
        changed = replace(attachment.veth, mtu=mtu, route_mtu=route_mtu)
        if changed.has_ipv6 and changed.mtu < MINIMUM_MTU[6]:
            raise DataplaneError(f"an MTU of {changed.mtu} would take away its IPv6 address")
        with closing(PodEnd(changed.netns)) as pod:
            pod.set_mtu(changed)
        host_end.configure_host_end(self._node.iproute, changed)
        self._node.assignments.put(replace(attachment, veth=changed))

    def set_gso_limits(self, limits: GsoLimits) -> None:
        """Give running pods these limits, and new ones from now on. Another call retries what has failed."""
        if limits != self._gso_limits:
            links, self._gso_limits = rtnl_read.links(), limits
            self._with_other_limits = {index for index, link in links.items() if link.gso_limits != limits}
        pending, self._with_other_limits = self._with_other_limits, set()
        for attachment in self._node.attachments() if pending else ():
            if attachment.veth.ifindex in pending and attachment.veth.netns.is_reachable():
                self._with_other_limits.add(attachment.veth.ifindex)
                with (
                    logging_failure(f"change the GSO limits of {attachment}"),
                    unless_vanished(attachment),
                    closing(PodEnd(attachment.veth.netns)) as pod,
                ):
                    self.write_gso_limits(attachment.veth, pod)
                    self._with_other_limits.remove(attachment.veth.ifindex)

    def write_gso_limits(self, veth: Veth, pod: PodEnd) -> None:
        """The node's end comes last, since it is the one that is compared."""
        if self._gso_limits:
            pod.set_gso_limits(veth, self._gso_limits)
            host_end.set_gso_limits(veth, self._gso_limits)

    def check_mac(self, attachment: Attachment, times: int) -> None:
        """Have the next calls of `follow_macs` look at this pod."""
        self._mac_checks_left[attachment.key] = times

    def follow_macs(self) -> None:
        """Look for a changed MAC in the pods that are due, and now and then in all."""
        due, self._mac_checks_left = self._mac_checks_left, {}
        if next(self._rounds) % _ROUNDS_BETWEEN_MAC_SCANS == 0:
            with logging_failure("read the pods' MACs"):
                due = dict.fromkeys(self._with_changed_macs(), 1) | due
        for attachment in self._node.attachments():
            if left := due.get(attachment.key):
                self._mac_checks_left[attachment.key] = left - 1
                if attachment.veth.netns.is_reachable():
                    with logging_failure(f"follow the MAC of {attachment}"), unless_vanished(attachment):
                        self._follow_mac(attachment)

    def _with_changed_macs(self) -> Iterator[AttachmentKey]:
        links = rtnl_read.links()
        for attachment in self._node.attachments():
            link = links.get(attachment.veth.ifindex)
            if link and rtnl_read.peer_mac(link) not in (None, attachment.veth.pod_mac):
                yield attachment.key

    def _follow_mac(self, attachment: Attachment) -> None:
        """If the pod's end has another MAC than its record, update the datapath, neighbours and record."""
        with closing(PodEnd(attachment.veth.netns)) as pod:
            changed = replace(attachment.veth, pod_mac=pod.read_mac(attachment.veth))
            if changed == attachment.veth:
                return
            self._node.programmer.add_pod(replace(attachment, veth=changed))
            host_end.configure_host_end(self._node.iproute, changed)
            pod.set_gateway_neighbours(changed, pod.index_of(changed.interface))  # a new MAC flushed them
        self._node.assignments.put(replace(attachment, veth=changed))
        log.info("%s now has the MAC %s", attachment, changed.pod_mac)
