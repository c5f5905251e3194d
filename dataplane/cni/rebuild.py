"""Rebuilding attachments from the kernel, for pods' links that the state file does not account for."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from dataplane.cni.ipam import Attachment
from dataplane.cni.link_alias import Alias, parse_alias
from dataplane.errors import DataplaneError
from dataplane.kernel import rtnl_read, shaping
from dataplane.kernel.rtnl_read import MAIN_TABLE
from dataplane.kernel.tags import ROUTE_PROTOCOL
from dataplane.node.pod_end import PodEnd, PodEndState
from dataplane.node.veth import UNKNOWN_NETNS, Lease, Netns, Veth, is_pod_link

_NAMESPACE_MOUNT = re.compile(rb"^\d+ \d+ \S+ net:\[\d+\] (\S+)", re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-7]{3})")
_USUAL_INTERFACE = "eth0"


def with_unrecorded(recorded: Collection[Attachment]) -> list[Attachment]:
    """Add to `recorded` a rebuilt attachment for each pod link that it does not match.

    A record is left out if such a link has its name or one of its addresses.
    """
    pod_links, by_name = _PodLinks(), {each.veth.name: each for each in recorded}
    rebuilt = [
        pod_links.attachment_on(index)
        for index, link in pod_links.links.items()
        if not pod_links.confirms(by_name.get(link.name), index)
    ]
    names = {each.veth.name for each in rebuilt}
    held = {address for each in rebuilt for address in each.link.addresses}
    others = (each for each in recorded if each.veth.name not in names)
    return [*(each for each in others if held.isdisjoint(each.link.addresses)), *rebuilt]


class _PodLinks:
    """A snapshot of the pods' links on the node, and of what else the kernel knows about them."""

    def __init__(self) -> None:
        self.links = {index: link for index, link in rtnl_read.links().items() if is_pod_link(link.name)}
        self._routes = defaultdict[int, dict[str, str]](dict)  # by link: each address's gateway
        for index, address, gateway in rtnl_read.host_routes(MAIN_TABLE, ROUTE_PROTOCOL):
            if index in self.links and gateway:
                self._routes[index][address] = gateway

    def confirms(self, record: Attachment | None, index: int) -> bool:
        """Whether a record still describes this link.

        A record without an index is of an ADD that broke off, unless the alias shows that it finished.
        """
        if record is None:
            return False
        if not record.veth.ifindex:
            return not self.links[index].alias
        leased = {lease.address for lease in record.veth.leases}
        return record.veth.ifindex == index and leased.issuperset(self._routes[index])

    @cached_property
    def _pod_macs(self) -> dict[int, str]:
        return {index: mac for index, _, mac in rtnl_read.permanent_entries(self.links.__contains__)}

    @cached_property
    def _limits(self) -> dict[int, shaping.RateLimit]:
        return shaping.read_limits()

    @cached_property
    def _namespaces(self) -> dict[int | None, Netns]:
        """The mounted network namespaces, by the id under which the node's links refer to them."""
        found: dict[int | None, Netns] = {}
        for path in _namespace_mounts():
            with suppress(DataplaneError, OSError):  # the node's own, or one that is going
                if (known_as := rtnl_read.netns_id(Path(path))) is not None:
                    found.setdefault(known_as, Netns.of_pod(path))
        return found

    def attachment_on(self, index: int) -> Attachment:
        link = self.links[index]
        namespace = self._namespaces.get(link.peer_netns, UNKNOWN_NETNS)
        inside = _read_pod_end(namespace, link.peer_index)
        alias = parse_alias(link.alias) or Alias(inside.interface)
        firsts = {lease.address: lease for lease in alias.first_leases()}
        leases = tuple(firsts.get(lease.address, lease) for lease in self._leases(index, inside.leases))
        veth = Veth(
            link.name,
            alias.interface,
            namespace,
            host_mac=link.mac,
            pod_mac=self._pod_macs.get(index, inside.mac),
            mtu=link.mtu,
            leases=leases,
            ifindex=index,
            port_mappings=alias.port_mappings(),
            ingress=self._limits.get(index),
            egress=inside.limit,
            route_mtu=inside.route_mtu,
        )
        return Attachment(
            alias.network,
            alias.container_id or link.name,
            alias.namespace,
            alias.name,
            veth,
            complete=bool((leases or firsts) and veth.pod_mac),
            pod_uid=alias.uid,
            follows_pod=alias.host_ports is None,
            first_leases=alias.first_leases(),
        )

    def _leases(self, index: int, inside: Iterable[Lease]) -> Iterator[Lease]:
        """A link's leases, as the node's routes show them.

        A pod may be able to change its own end, so `inside` counts only where the node has lost its routes.
        """
        claimed = {lease.version: lease for lease in inside}
        in_use = {lease.gateway for lease in claimed.values()}
        routed = [Lease(*each) for each in self._routes[index].items()]
        routed.sort(key=lambda lease: lease.gateway in in_use)  # the one with the default route goes last
        for version in (4, 6):
            own = claimed.get(version)
            if found := [lease for lease in routed if lease.version == version]:
                yield from (replace(lease, metric=own.metric if own else 0) for lease in found)
            elif own and not any(own.address in addresses for addresses in self._routes.values()):
                yield own


def _read_pod_end(namespace: Netns, index: int) -> PodEndState:
    try:
        with closing(PodEnd(namespace)) as pod:
            return pod.read_end(index)
    except (DataplaneError, OSError):
        return PodEndState(_USUAL_INTERFACE)


def _namespace_mounts() -> list[str]:
    points = _NAMESPACE_MOUNT.findall(Path("/proc/self/mountinfo").read_bytes())
    return [os.fsdecode(_ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), point)) for point in points]
