"""Checks for BPF maps, the conntrack table and pod CIDRs that are nearly full."""

from collections.abc import Iterator
from contextlib import suppress

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding
from dataplane.addresses import Network, gateway_of
from dataplane.cni.ipam import capacity
from dataplane.cni.previous_cni import PreviousPods
from dataplane.ebpf.dump import summaries
from dataplane.ebpf.map_sizes import FLAGS
from dataplane.kernel import sysctl
from dataplane.layout import MAPS

_NEARLY = 0.9
_LARGEST_CIDR_SEARCHED = 1024  # each address costs a route lookup
# These refuse new entries when they are full. The others are always full, or make room by themselves.
_WATCHED_MAPS = (
    *("flows", "frontends", "backends", "source_ranges", "links", "pods", "networks", "unmasqueraded"),
    *("tunnel_peers", "dns_servers", "policy_subjects", "policy_classes", "policy_tables", "policy_rulings"),
)


def check_maps(context: CheckContext) -> Iterator[Finding]:
    with suppress(FileNotFoundError):  # nothing is pinned under the netlink backend
        for found in summaries(context.pins):
            name, fill = found["name"], _fill(found["entries"], found["capacity"])
            if fill and name in _WATCHED_MAPS:
                remedy = f"Raise {FLAGS[MAPS[name].capacity]}, and restart the agent."
                yield Finding(f"the BPF map {name} is {fill}", remedy)
    with suppress(FileNotFoundError):  # conntrack is not loaded
        used, limit = (int(sysctl.read(f"netfilter/nf_conntrack_{name}")) for name in ("count", "max"))
        if limit and (fill := _fill(used, limit)):
            yield Finding(
                f"the kernel's conntrack table is {fill}",
                "Raise its limit, also in /etc/sysctl.d.",
                f"sysctl -w net.netfilter.nf_conntrack_max={2 * limit}",
            )


def check_addresses(context: CheckContext) -> Iterator[Finding]:
    cidrs = context.desired.own.networks
    held = [address for pod in context.pods for address in pod.link.addresses]
    for cidr in cidrs:
        ours = sum(address in cidr for address in held)
        used = max(ours, _in_use(cidr, context))
        if fill := _fill(used, capacity(cidr)):
            others = f", {used - ours} of them held by another CNI's pods or the node" if used > ours else ""
            yield Finding(
                f"the pod CIDR {cidr} is {fill}{others}",
                "Move pods away and lower the kubelet's maxPods, or register the Node again "
                "with a larger CIDR (kube-controller-manager's --node-cidr-mask-size).",
            )


def _in_use(cidr: Network, context: CheckContext) -> int:
    """Count the addresses that the allocator sees as taken. Returns 0 if the CIDR is too large to search."""
    if capacity(cidr) > _LARGEST_CIDR_SEARCHED:
        return 0
    previous = PreviousPods()
    previous.scan({pod.veth.name for pod in context.pods})
    return sum(previous.holds(gateway_of(cidr) + 1 + step) for step in range(capacity(cidr)))


def _fill(used: int, size: int) -> str | None:
    if used < _NEARLY * size:
        return None
    return f"{'full' if used >= size else 'nearly full'}: {used} of {size}"
