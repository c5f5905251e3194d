"""The desired state, written into maps, with the programs on the right links."""

import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pyroute2 import IPRoute

from dataplane.addresses import Address, Network, gateway_of, host_network
from dataplane.backend import Damage, Suspect, UnhookedLink
from dataplane.ebpf import flow_table
from dataplane.ebpf.cluster_ips import ClusterIpMap
from dataplane.ebpf.coexistence import former_masquerade
from dataplane.ebpf.coexistence.kube_proxy_bypass import KubeProxyBypass, may_have_kube_proxys_rules
from dataplane.ebpf.coexistence.on_link import OnLinkFrontends
from dataplane.ebpf.coexistence.slow_path import SlowPath
from dataplane.ebpf.dns import KernelAnswers
from dataplane.ebpf.hooks import tc
from dataplane.ebpf.hooks.links import (
    LOOPBACK,
    HookedLink,
    NodeHooks,
    Role,
    attach_programs,
    let_loopback_take_replies,
)
from dataplane.ebpf.hooks.netkit import Netkit
from dataplane.ebpf.hooks.tc import TcHook
from dataplane.ebpf.hooks.xdp import Xdp, XdpMode
from dataplane.ebpf.load.loader import Datapath
from dataplane.ebpf.maps import THIS_NODE, ClaimedMap, MapFullError, fullness_of
from dataplane.ebpf.observer import EbpfObserver
from dataplane.ebpf.policy.learned import KernelLearnedAddresses
from dataplane.ebpf.policy.maps import PolicyMaps, explained
from dataplane.ebpf.policy.stack import StackPolicy
from dataplane.ebpf.services import ServiceMaps
from dataplane.ebpf.sweep import drop_expired
from dataplane.ebpf.trace import BpfTracer
from dataplane.errors import DataplaneError
from dataplane.kernel import conntrack_size
from dataplane.limits import Limits
from dataplane.node.firewall.nft import has_bridge_tables
from dataplane.observation import Observer
from dataplane.policy_state import PolicyChanges
from dataplane.problems import Problems
from dataplane.state import Frontend, FrontendKey, LocalNode, PeerPath, PodLink, Uplink

log = logging.getLogger(__name__)

_MAX_MTU = 0xFFFF
_DETOUR = "detour"  # as the owner of a map's entries
_ROUNDS_BETWEEN_EXPIRIES = 30
_WHEN_FULL = {
    "links": "nothing is masqueraded on some links",
    "bridge_ports": "netfilter may drop replies that come through some bridges",
    "route_sources": "pods are masqueraded to the wrong address towards some networks",
    "untracked": "some Services do not give way to the node's own server",
    "pods": "some pods are cut off",
    "networks": "some nodes and their pods are treated as outside the cluster",
    "unmasqueraded": "the wrong destinations may be masqueraded",
    "tunnel_peers": "what some nodes send through the tunnel is dropped",
}


class EbpfBackend:
    """The `Backend` that forwards with eBPF. It hands each kind of state to the part that writes its maps."""

    name = "ebpf"
    hairpins_ipv6_from_node_address = False

    def __init__(
        self,
        datapath: Datapath,
        iproute: IPRoute,
        problems: Problems,
        limits: Limits,
        tcp_idle_timeout: float,
        xdp_mode: XdpMode = XdpMode.OFF,
        beside_proxy: bool = False,
        skips_host_rules: bool = False,
        uses_netkit: bool = False,
        on_damage: Callable[[Damage], None] | None = None,
    ) -> None:
        self._datapath, self._iproute, self._problems = datapath, iproute, problems
        self._maps = {name: ClaimedMap(datapath.maps[name]) for name in _WHEN_FULL}
        self._services = ServiceMaps(datapath.maps, problems)
        self._cluster_ips = ClusterIpMap(datapath.maps["cluster_ips"])
        self._policy = PolicyMaps(datapath.maps, self._switch_policy, problems)
        self._node = LocalNode((), frozenset(), (), None, frozenset())
        self._stack_policy = StackPolicy(self._node, problems, limits) if beside_proxy else None
        beside = self._stack_policy.learned_addresses if self._stack_policy else None
        self.learned_addresses = KernelLearnedAddresses(datapath, problems, beside)
        self.observer: Observer = EbpfObserver(datapath, problems, self._stack_policy)
        self.tracer = BpfTracer(datapath)
        self.dns_cache = self.dns_tap = KernelAnswers(datapath, problems)
        self._kube_proxy_bypass = KubeProxyBypass(problems)
        self._slow_path = SlowPath(
            iproute, self._maps["untracked"], self._services.keys, problems, skips_rules=skips_host_rules
        )
        self._on_link = OnLinkFrontends(iproute, self._services.keys, problems, limits)
        self._node_hooks = NodeHooks(iproute, datapath)
        self._xdp = Xdp(datapath, iproute, xdp_mode)
        self._netkit = Netkit(datapath, problems) if uses_netkit else None
        self._settings = {**datapath.maps["settings"].get(0), "tcp_idle_timeout": int(tcp_idle_timeout * 1e9)}
        self._pods: dict[int, PodLink] = {}
        self._rounds = itertools.count()
        self._active = False
        if on_damage:
            self._watch_tables(partial(on_damage, Suspect.TABLES))

    def set_node(self, node: LocalNode) -> None:
        self._node = node
        self._on_link.set_node(node)
        if self._stack_policy:
            self._stack_policy.set_node(node)
        gateways = [gateway_of(cidr) for cidr in node.pod_cidrs]
        self._set_places(
            THIS_NODE, local_pods=node.pod_cidrs, this_node=map(host_network, (*node.addresses, *gateways))
        )
        self._maps["unmasqueraded"].set(THIS_NODE, ((_prefix(network), 1) for network in node.unmasqueraded))
        links = (LOOPBACK, *node.links, *node.inbound_links)
        self._maps["links"].set(THIS_NODE, ((link.ifindex, _encode_link(link)) for link in links))
        self._maps["bridge_ports"].set(THIS_NODE, ((port.ifindex, port.bridge) for port in node.bridge_ports))
        self._maps["route_sources"].set(
            THIS_NODE,
            (
                ({"ifindex": link.ifindex, **_prefix(network)}, source)
                for link in node.links
                for network, source in link.route_sources
            ),
        )
        for pod in self._pods.values():
            self._write_pod(pod)
        self._datapath.maps["encryption"].put(0, _encode_encryption(node))
        self._settings |= {
            "gateways": _by_family(gateways),
            "tunnel_address": node.tunnel.address if node.tunnel else None,
            "tunnel_ifindex": node.tunnel.link.ifindex if node.tunnel else 0,
            "tunnel_port": node.tunnel.port if node.tunnel else 0,
        }
        self._revalidate_flows()
        if self._active:
            self._attach_to_node()
            self._follow_host_rules()

    def update_peers(self, changes: Mapping[str, PeerPath | None]) -> None:
        for name, path in changes.items():
            path = path or PeerPath((), (), None)
            self._set_places(
                name, peer_pods=path.pod_cidrs, peer_node=map(host_network, path.direct_addresses)
            )
            holes = ((_prefix(host_network(address)), 0) for address in path.tunnelled_addresses)
            self._maps["unmasqueraded"].set(name, holes)
            self._maps["tunnel_peers"].set(name, [(path.tunnel_address, 1)] if path.tunnel_address else [])
        self._revalidate_flows()

    def update_frontends(
        self, changes: Mapping[FrontendKey, Frontend | None], cluster_ips: Mapping[Address, bool] = {}
    ) -> None:
        self._slow_path.note_frontends(changes)
        if self._services.update(changes) | self._cluster_ips.update(cluster_ips):
            self._revalidate_flows()
        self._slow_path.end_stale_flows()
        self._kube_proxy_bypass.update(changes)
        self._on_link.update(changes)

    def update_policy(self, changes: PolicyChanges) -> None:
        try:
            if self._stack_policy:
                self._stack_policy.update(changes)
        finally:
            try:
                self._policy.update(changes)
            finally:
                with explained():
                    self.learned_addresses.update(changes.subjects)

    def add_pod(self, pod: PodLink) -> None:
        self._pods[pod.ifindex] = pod
        self._policy.set_link(pod.name, pod.ifindex)
        self.learned_addresses.set_link(pod.name, pod.ifindex)
        if self._stack_policy:
            self._stack_policy.learned_addresses.set_pod(pod.name, pod.addresses)
        if self._write_pod(pod):
            self._revalidate_flows()
        if not self._maps["pods"].holds_all_of(pod.name):
            raise MapFullError(self._datapath.maps["pods"])
        if self._active:
            self._attach_to_pods([pod])

    def remove_pod(self, pod: PodLink) -> None:
        self._pods.pop(pod.ifindex, None)
        self._maps["pods"].set(pod.name, [])
        if self._netkit:
            self._netkit.detach(pod)
        self.learned_addresses.set_link(pod.name, None)
        if self._stack_policy:
            self._stack_policy.learned_addresses.set_pod(pod.name, ())
        self._revalidate_flows()
        with suppress(DataplaneError):  # `maintain` tries again, and a pod must always be able to go
            self._policy.set_link(pod.name, None)

    @property
    def awaits_policy(self) -> bool:
        return bool(self._pods) and not self._settings["knows_policy"]

    def activate(self) -> None:
        self._services.prune()
        self._cluster_ips.prune()
        self._note_foreign_nat()
        self._datapath.take_over()
        self._follow_host_rules()
        for claimed in self._maps.values():
            claimed.prune()
        self._revalidate_flows()
        # The node's links first, so that replies find their way once pods' packets take ours.
        self._attach_to_node()
        self._attach_to_pods(self._pods.values())
        self._active = True
        self._kube_proxy_bypass.maintain()
        self._on_link.repair()
        former_masquerade.retire()
        self._node_hooks.detach_all_but(self._pods.keys())
        self._datapath.drop_other_loads()

    def maintain(self) -> None:
        self._datapath.restore_pins()
        # Pods' traffic to the outside passes conntrack, which must not fill before a client's share does.
        conntrack_size.make_room(self._problems, flow_table.capacity(self._datapath.maps))
        self._cluster_ips.update({})
        if any([self._services.tidy(), *(claimed.retry() for claimed in self._maps.values())]):
            self._revalidate_flows()
        full = [claimed.map for claimed in self._maps.values() if claimed.unplaced]
        self._problems.set("full maps", *(fullness_of(each, _WHEN_FULL[each.spec.name]) for each in full))
        if next(self._rounds) % _ROUNDS_BETWEEN_EXPIRIES == 0:
            for name in ("affinities", "fragments", "dns_questions", "dns_hits"):
                drop_expired(self._datapath.maps[name])
            if self._active:
                self.learned_addresses.forget_departed_pods()
        if self._active:
            let_loopback_take_replies()
            self._kube_proxy_bypass.maintain()
            self._note_foreign_nat()
        self._policy.maintain()
        self._repair_tables()

    def repair(self, damage: Damage) -> None:
        match damage:
            case Suspect.EVERYTHING:
                self._on_link.repair()
                _log_repairs([*self._attach_to_node(), *self._attach_to_pods(self._pods.values())])
            case Suspect.TABLES:
                self._repair_tables()
            case UnhookedLink(ifindex) if ifindex in self._pods:
                _log_repairs(self._attach_to_pods([self._pods[ifindex]]))
            case UnhookedLink(ifindex) if self._node_hooks.is_required(ifindex):
                self._follow_host_rules()
                _log_repairs(self._attach_to_node())

    def read_frontends(self) -> dict[FrontendKey, Frontend]:
        return self._services.read()

    def read_pod_links(self) -> set[int]:
        wanted = tc.name_of(self._datapath.programs["from_pod"])
        known = {pod["ifindex"] for _, pod in self._datapath.maps["pods"].items()}
        return {index for index in known if tc.filter_name(self._iproute, index, TcHook.INGRESS) == wanted}

    def read_policy_links(self) -> set[str]:
        return self._policy.read_links()

    def wanted_entries(self) -> dict[str, dict[bytes, bytes]]:
        return {name: claimed.wanted() for name, claimed in self._maps.items()}

    def describe(self) -> dict[str, Any]:
        return {
            "flows": {
                "live": flow_table.count(self._datapath.maps),
                "capacity": flow_table.capacity(self._datapath.maps),
            },
            "mapMemoryBytes": sum(self.observer.memory().values()) or None,
            "xdp": self._xdp.describe(),
            "slowPath": self._slow_path.reasons,
            "programs": {
                name: {"id": program.id, "verifiedInstructions": program.verified_instructions}
                for name, program in self._datapath.programs.items()
            },
        }

    def _watch_tables(self, alert: Callable[[], None]) -> None:
        if self._stack_policy:
            self._stack_policy.watch(alert)
        self._slow_path.watch(alert)

    def _repair_tables(self) -> None:
        if self._active:
            self._follow_host_rules()
        if self._stack_policy:
            self._stack_policy.maintain()

    def _set_places(self, owner: str, **places: Iterable[Network]) -> None:
        entries = [
            (_prefix(network), {"place": place}) for place, networks in places.items() for network in networks
        ]
        self._maps["networks"].set(owner, entries)

    def _write_pod(self, pod: PodLink) -> bool:
        entry = {
            "ifindex": pod.ifindex,
            "pod_mac": pod.pod_mac,
            "host_mac": pod.host_mac,
            "shaped_mtu": min(self._node.pod_link_mtu, _MAX_MTU) if pod.shaped else 0,
        }
        return self._maps["pods"].set(pod.name, ((address, entry) for address in pod.addresses))

    def _switch_policy(self, version: int, audits: bool) -> None:
        self._settings |= {"policy_version": version, "audits": audits, "knows_policy": True}
        self._settings["stack_judges"] = bool(self._stack_policy and self._stack_policy.is_in_force)
        self._revalidate_flows()

    def _note_foreign_nat(self) -> None:
        """Tells the programs whether kube-proxy may have open connections, which they must leave alone."""
        self._datapath.maps["foreign_nat"].put(0, may_have_kube_proxys_rules())

    def _revalidate_flows(self) -> None:
        """Writes the settings with a new generation, so that each flow's next packet is checked again."""
        self._settings["generation"] = (self._settings["generation"] + 1) % 2**32
        self._datapath.maps["settings"].put(0, self._settings)

    def _follow_host_rules(self) -> None:
        """Turns the detour on or off, as the operator's netfilter rules now require."""
        changed, link = self._slow_path.refresh(self._node), self._slow_path.link
        wanted = {
            "detours": [bool(address) for address in _by_family(link.sources if link else ())],
            "bridges_filter": bool(self._node.bridge_ports) and has_bridge_tables(),
            "detour_ifindex": link.ifindex if link else 0,
        }
        changed |= self._maps["links"].set(_DETOUR, [(link.ifindex, _encode_link(link))] if link else [])
        if (
            changed
            or not self._active
            or any(self._settings[name] != value for name, value in wanted.items())
        ):
            self._node_hooks.attach_to_detour(link)
            self._settings |= wanted
            self._revalidate_flows()
        self._slow_path.settle()

    def _attach_to_node(self) -> list[str]:
        attached = self._node_hooks.attach(self._node)
        self._xdp.attach([link for link in self._node.uplinks if link.mac])
        return attached

    def _attach_to_pods(self, pods: Collection[PodLink]) -> list[str]:
        wanted = [HookedLink(pod.ifindex, pod.name, Role.POD) for pod in pods]
        attached = attach_programs(self._iproute, self._datapath, wanted)
        if self._netkit:
            for pod in pods:
                self._netkit.attach(pod)
        return attached


def _log_repairs(links: Iterable[str]) -> None:
    for name in links:
        log.warning("attached the datapath to %s again", name)


def _prefix(network: Network) -> dict[str, Any]:
    return {"ipv6": network.version == 6, "network": network}


def _by_family(addresses: Iterable[Address]) -> list[Address | None]:
    found = {address.version: address for address in addresses}
    return [found.get(4), found.get(6)]


def _encode_link(link: Uplink) -> dict[str, Any]:
    return {
        "sources": _by_family(link.sources),
        "mac": link.mac or LOOPBACK.mac,
        "mtu": min(link.mtu, _MAX_MTU),
    }


def _encode_encryption(node: LocalNode) -> dict[str, Any]:
    wireguard = node.wireguard
    return {
        "ifindex": wireguard.link.ifindex if wireguard else 0,
        "port": wireguard.port if wireguard else 0,
        "is_required": node.requires_encryption,
        "addresses": _by_family(wireguard.addresses if wireguard else ()),
    }
