"""New addresses for stranded pods, whose first ones are from pod CIDRs that the node no longer has."""

import logging
from collections.abc import Collection
from contextlib import closing

from msgspec.structs import replace

from dataplane.addresses import Network
from dataplane.cni.ipam import Attachment, is_within, leases_to_keep
from dataplane.cni.node_pods import NodePods
from dataplane.cni.protocol import AttachmentKey
from dataplane.node import host_end
from dataplane.node.pod_end import PodEnd

log = logging.getLogger(__name__)


class Renumbering:
    """Knows which pods are stranded, and gives them addresses from the present pod CIDRs."""

    def __init__(self, node: NodePods) -> None:
        self._node = node
        self._pod_cidrs: tuple[Network, ...] = ()
        self._stranded: set[AttachmentKey] = set()
        self._renumbered: set[AttachmentKey] = set()  # by this process; an earlier one may have died halfway

    def set_pod_cidrs(self, pod_cidrs: tuple[Network, ...]) -> None:
        self._pod_cidrs = pod_cidrs
        self._stranded = {each.key for each in self._node.attachments() if self._is_stranded(each)}

    def forget(self, attachment: Attachment) -> None:
        self._stranded.discard(attachment.key)
        self._renumbered.discard(attachment.key)

    def stranded(self) -> list[Attachment]:
        """The attachments whose first addresses are from pod CIDRs that this node no longer has."""
        attachments = self._node.assignments.attachments
        return [attachments[key] for key in self._stranded if attachments[key].complete]

    def renumber(self, attachment: Attachment, others_cidrs: Collection[Network]) -> None:
        """Give a stranded pod addresses from this node's pod CIDRs.

        It keeps its first addresses too, unless they lie in `others_cidrs`, the pod CIDRs of other nodes.
        """
        held, firsts = attachment.veth.leases, attachment.reported_leases
        kept = leases_to_keep(attachment, self._pod_cidrs, others_cidrs)
        metrics = {lease.version: lease.metric for lease in firsts}
        lacking = [
            cidr
            for cidr in self._pod_cidrs
            if cidr.version in metrics and not any(is_within(lease, [cidr]) for lease in kept)
        ]
        if tuple(kept) == held and not lacking and attachment.key in self._renumbered:
            return
        with closing(PodEnd(attachment.veth.netns)) as pod:
            added = self._node.choose_leases(lacking, metrics)
            made = replace(attachment.veth, leases=(*kept, *added))
            dropped = [lease for lease in held if lease not in kept]
            # Each address is on record for as long as the pod may have it.
            interim = replace(
                attachment, veth=replace(made, leases=(*dropped, *made.leases)), first_leases=firsts
            )
            self._node.assignments.put(interim)
            self._renumbered.discard(attachment.key)
            self._node.set_alias(interim)
            self._node.programmer.add_pod(replace(interim, veth=made))
            host_end.configure_host_end(self._node.iproute, made)
            pod.renumber(made, dropped)
            host_end.withdraw_leases(made, dropped)
        changed = replace(attachment, veth=made, first_leases=() if made.leases == firsts else firsts)
        self._node.assignments.put(changed)
        self._node.set_alias(changed)
        self._renumbered.add(changed.key)
        if not self._is_stranded(changed):
            self._stranded.discard(changed.key)
        log.info("%s now has %s", changed, ", ".join(lease.address for lease in made.leases))

    def _is_stranded(self, attachment: Attachment) -> bool:
        leases = attachment.veth.leases if self._pod_cidrs else ()
        return bool(attachment.first_leases) or not all(is_within(lease, self._pod_cidrs) for lease in leases)
