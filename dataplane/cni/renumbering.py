"""Which addresses a running pod should have once its node's pod CIDRs have changed."""

from collections.abc import Collection, Iterable

from dataplane.addresses import Network, parse_address
from dataplane.cni.ipam import Attachment, is_assignable
from dataplane.node.veth import Lease


def fits(lease: Lease, pod_cidrs: Iterable[Network]) -> bool:
    return any(is_assignable(parse_address(lease.address), cidr) for cidr in pod_cidrs)


def leases_to_keep(
    attachment: Attachment, pod_cidrs: Collection[Network], others_cidrs: Collection[Network]
) -> list[Lease]:
    """Per family, the first and then one that fits.

    The kubelet knows the pod by the first, so the pod has that whenever it is no one else's to use.
    """
    kept = []
    for first in attachment.reported_leases:
        if fits(first, pod_cidrs):
            kept.append(first)
            continue
        addresses = parse_address(first.address), parse_address(first.gateway)
        if not any(address in cidr for cidr in others_cidrs for address in addresses):
            kept.append(first)
        held = (lease for lease in attachment.veth.leases if lease.version == first.version)
        kept += [lease for lease in held if fits(lease, pod_cidrs)][:1]
    return kept
