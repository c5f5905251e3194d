"""The netlink backend, which writes the desired state into one nftables table, and policy into another."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pyroute2 import IPRoute

from dataplane.addresses import Address
from dataplane.backend import Damage, Suspect
from dataplane.errors import DataplaneError
from dataplane.kernel import conntrack_size, sysctl
from dataplane.kernel.links import index_of
from dataplane.kernel.listening_ports import listening_ports
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.sets import no_elements
from dataplane.kernel.netfilter.table_monitor import TableMonitor
from dataplane.limits import Limits
from dataplane.nftables import affinity, bridges, dump, elements
from dataplane.nftables.conntrack import stale
from dataplane.nftables.conntrack.missed_flows import ENDED_FLOWS_FILE, MissedFlows
from dataplane.nftables.conntrack.observer import SYSCTLS, NetlinkObserver
from dataplane.nftables.dns import NflogTap
from dataplane.nftables.elements import additions, difference
from dataplane.nftables.peers import PeerElements
from dataplane.nftables.ruleset.names import BACKEND_NAME, TABLE
from dataplane.nftables.ruleset.timeouts import tcp_timeouts
from dataplane.nftables.source_ports import SourcePorts
from dataplane.nftables.table import ServiceTable, supported_timeouts
from dataplane.policy import spec as policy_spec
from dataplane.policy.names.address_sets import AddressSets
from dataplane.policy.primary.node_table import PolicyTable, read_links
from dataplane.policy_state import PolicyChanges
from dataplane.problems import Problems
from dataplane.state import Frontend, FrontendKey, LocalNode, PeerPath, PodLink, Protocol

_WRITE_TABLE, _END_FLOWS, _SET_SYSCTLS = f"write the table {TABLE}", "end stale flows", "set sysctls"
_WRITE_POLICY = f"write the table {policy_spec.TABLE}"
_WRITE_BRIDGES = f"write the table {bridges.TABLE}"
_ROUTE_LOCALNET = "ipv4/conf/all/route_localnet"  # the last release set it
_LONGEST_TIMEOUT = 2**31 // 1000  # seconds; the kernel keeps it as an int of jiffies


class NetlinkBackend:
    """Implements `Backend` with nftables and conntrack.

    A change is one transaction. If that fails, or someone else writes to the table, it is replaced whole.
    Until `activate`, changes to the Service table are only remembered.
    """

    name = BACKEND_NAME
    dns_cache = tracer = None
    # The kernel chooses a hairpin's source here, and passes over the IPv6 gateway, which is deprecated.
    hairpins_ipv6_from_node_address = True
    awaits_policy = False  # an earlier agent's eBPF programs enforce policy until they are removed

    def __init__(
        self,
        iproute: IPRoute,
        problems: Problems,
        limits: Limits,
        tcp_idle_timeout: float,
        state_dir: Path | None = None,
        on_damage: Callable[[Damage], None] | None = None,
    ) -> None:
        idle_seconds = min(math.ceil(tcp_idle_timeout), _LONGEST_TIMEOUT)
        try:
            timeouts = supported_timeouts(idle_seconds, limits)
        except DataplaneError as error:
            raise DataplaneError(
                "the netlink backend needs CAP_NET_ADMIN, the package nftables (1.0.6 or later) and a kernel "
                f"with nf_tables, NAT, logging and conntrack labels: {error}"
            ) from error
        self._problems, self._limits = problems, limits
        self.dns_tap = NflogTap(problems)
        monitor = TableMonitor()
        self._table, self._bridges = ServiceTable(timeouts, monitor, limits), bridges.BridgeTable(monitor)
        self._sysctls = SYSCTLS | {
            f"netfilter/nf_conntrack_tcp_timeout_{state}": str(tcp_timeouts(idle_seconds)[state])
            for state in ("established", "close_wait")  # the two that kube-proxy sets
        }
        self._node = LocalNode((), frozenset(), (), None, frozenset())
        self.learned_addresses = learned = AddressSets(problems, limits)
        self.observer = NetlinkObserver(
            problems,
            limits,
            self._node,
            timeouts,
            MissedFlows(state_dir and state_dir / ENDED_FLOWS_FILE),
            learned,
        )
        self._policy = PolicyTable(monitor, problems, limits, self.observer.refresh, learned)
        self._peers = PeerElements()
        self._source_ports = SourcePorts(self._node)
        self._frontends: dict[FrontendKey, Frontend] = {}
        self._cluster_ips: set[Address] = set()
        self._pods: dict[str, PodLink] = {}
        # What may have left stale flows. Conntrack is searched for them once the table is right.
        self._frontends_to_check: set[FrontendKey] = set()
        self._frontends_to_check_later: set[FrontendKey] = set()
        self._removed_pod_addresses: set[Address] = set()
        self._peers_to_check: set[Address] = set()
        self._must_check_all_flows = False
        self._must_check_addresses = self._must_check_routes = False
        self._active = False
        if on_damage:
            self.observer.client_limiter.alert = learned.alert = alert = partial(on_damage, Suspect.TABLES)
            monitor.alert(alert)

    def set_node(self, node: LocalNode) -> None:
        former, self._node = self._node, node
        self._must_check_addresses |= not stale.own_addresses(former) <= stale.own_addresses(node)
        self._must_check_routes |= former.links != node.links
        self._policy.set_pod_cidrs(node.pod_cidrs)
        self._update_observer()
        commands = difference(elements.of_node(former), elements.of_node(node))
        self._commit(commands + self._source_ports.set_node(node, self._frontends))

    def update_peers(self, changes: Mapping[str, PeerPath | None]) -> None:
        commands = self._peers.update(changes)
        self._update_observer()
        if commands:
            self._check_peers(filter(None, changes.values()))
            self._commit(commands)

    def update_frontends(
        self, changes: Mapping[FrontendKey, Frontend | None], cluster_ips: Mapping[Address, bool] = {}
    ) -> None:
        removed = {address for address, exists in cluster_ips.items() if not exists} & self._cluster_ips
        added = {address for address, exists in cluster_ips.items() if exists} - self._cluster_ips
        self._cluster_ips ^= removed | added
        old = {key: self._frontends.pop(key) for key in changes if key in self._frontends}
        new = {key: frontend for key, frontend in changes.items() if frontend}
        self._frontends.update(new)
        self.observer.update_frontends(changes)
        port_commands = self._source_ports.update_frontends(changes)
        if self._policy.taps_other_servers:  # a new server's first replies must count too
            with self._attempt(_WRITE_POLICY):
                self._policy.maintain()
        if self._active:
            for key in changes:
                if stale.may_strand_flows(old.get(key), new.get(key)):
                    (
                        self._frontends_to_check
                        if key.protocol is Protocol.UDP
                        else self._frontends_to_check_later
                    ).add(key)
            commands = difference(elements.of_frontends(old.items()), elements.of_frontends(new.items()))
            commands += difference(elements.of_cluster_ips(removed), elements.of_cluster_ips(added))
            self._commit(commands + port_commands, new.values())

    def add_pod(self, pod: PodLink) -> None:
        former = [self._pods[pod.name]] if pod.name in self._pods else []
        commands = difference(elements.of_pods(former), elements.of_pods([pod]))
        self._pods[pod.name] = pod
        self.learned_addresses.set_pod(pod.name, pod.addresses)
        self._commit(commands)
        self._require_table()

    def remove_pod(self, pod: PodLink) -> None:
        former = [self._pods.pop(pod.name)] if pod.name in self._pods else []
        self._removed_pod_addresses.update(pod.addresses)
        self.learned_addresses.set_pod(pod.name, ())
        self._commit(difference(elements.of_pods(former), no_elements()))

    def update_policy(self, changes: PolicyChanges) -> None:
        with self._writing_policy():
            self._policy.update(changes)

    def activate(self) -> None:
        self._active = True
        self._update_observer()
        self.repair(Suspect.EVERYTHING)

    def maintain(self) -> None:
        # TCP and SCTP clients wait a second before they try again, so their flows need not hold up a change.
        self._frontends_to_check |= self._frontends_to_check_later
        self._frontends_to_check_later.clear()
        self._commit(
            self._source_ports.set_listening(listening_ports()) + self.observer.client_limiter.take_commands()
        )
        conntrack_size.make_room(self._problems)
        with self._writing_policy():
            self._policy.maintain()
        self._require_table()

    def repair(self, damage: Damage) -> None:
        if damage is Suspect.EVERYTHING:
            self._must_check_routes |= len(self._node.links) > 1
            self.maintain()
        elif damage is Suspect.TABLES:
            with self._writing_policy():
                self._policy.maintain()
            self._commit(self.observer.client_limiter.take_commands())

    def read_frontends(self) -> dict[FrontendKey, Frontend]:
        return dump.frontends()

    def read_pod_links(self) -> set[int]:
        return {index for name in dump.pod_link_names() if (index := index_of(name))}

    def read_policy_links(self) -> set[str]:
        return read_links()

    def wanted_entries(self) -> dict[str, dict[bytes, bytes]]:
        return {}

    def describe(self) -> dict[str, Any]:
        return {"table": TABLE}

    def _update_observer(self) -> None:
        if self._active:
            self.observer.set_cluster(self._node, self._peers.prefixes)

    def _check_peers(self, paths: Iterable[PeerPath]) -> None:
        if self._node.requires_encryption:
            self._peers_to_check.update(address for path in paths for address in path.direct_addresses)

    def _commit(self, commands: str, frontends: Collection[Frontend] = ()) -> None:
        """Bring the kernel up to date, given what has just changed, and catch up on what failed before."""
        if not self._active:
            return
        with self._attempt(_WRITE_TABLE):
            if self._table.is_intact():
                self._table.change(elements.chains_for(frontends), commands)
            if not self._table.is_intact():
                self._replace_table()
        if self._table.is_intact():
            with self._attempt(_WRITE_BRIDGES):
                self._bridges.maintain(self._node)
            with self._attempt(_SET_SYSCTLS):
                self._set_sysctls()
            with self._attempt(_END_FLOWS):
                self._end_stale_flows()

    def _replace_table(self) -> None:
        parts = (
            elements.of_node(self._node),
            self._peers.all(),
            self._source_ports.all(),
            elements.of_pods(self._pods.values()),
            elements.of_frontends(self._frontends.items()),
            elements.of_cluster_ips(self._cluster_ips),
            affinity.current_elements(self._limits),
        )
        self.observer.refresh()
        commands = "".join(map(additions, parts)) + self.observer.client_limiter.take_commands(
            for_new_table=True
        )
        self._table.replace(elements.chains_for(self._frontends.values()), commands)
        self._must_check_all_flows = self._must_check_addresses = self._must_check_routes = True
        self._check_peers(self._peers.paths())

    def _set_sysctls(self) -> None:
        """Sets conntrack's sysctls, which exist only once our table has loaded conntrack."""
        sysctl.restore(_ROUTE_LOCALNET, self.name)
        for name, value in self._sysctls.items():
            sysctl.override(name, value, self.name)

    def _end_stale_flows(self) -> None:
        if self._must_check_all_flows:
            stale.end_all_stale_flows(self._frontends, self._node)
        elif self._frontends_to_check:
            stale.end_flows_to(
                {key: self._frontends.get(key) for key in self._frontends_to_check}, self._node
            )
        self._must_check_all_flows = False
        self._frontends_to_check.clear()
        if self._must_check_addresses:
            stale.end_flows_from_lost_addresses(self._node)
            self._must_check_addresses = False
        if self._peers_to_check:
            stale.end_flows_masqueraded_to(self._peers_to_check, self._node)
            self._peers_to_check.clear()
        if self._must_check_routes:
            stale.end_rerouted_flows(self._node)
            self._must_check_routes = False
        if self._removed_pod_addresses:
            flows = (flow for address in self._removed_pod_addresses for flow in conntrack.flows_of(address))
            conntrack.delete(flows, "pod_removed")
            self._table.change(set(), affinity.deletion_commands(self._removed_pod_addresses))
            self._removed_pod_addresses.clear()

    def _require_table(self) -> None:
        """Raises unless the table is up to date. A pod's set-up and the agent's readiness depend on it."""
        if self._active and not self._table.is_intact():
            raise DataplaneError(f"the table {TABLE} is not up to date")

    @contextmanager
    def _writing_policy(self) -> Iterator[None]:
        """Reports a failure as a problem, and raises it."""
        try:
            yield
        except (DataplaneError, OSError) as error:
            self._problems.set(_WRITE_POLICY, message := f"cannot {_WRITE_POLICY}: {error}")
            raise DataplaneError(message) from error
        self._problems.clear(_WRITE_POLICY)

    @contextmanager
    def _attempt(self, action: str) -> Iterator[None]:
        """Reports a failure as a problem, and goes on. The next `_commit` tries again."""
        try:
            yield
        except (DataplaneError, OSError) as error:
            self._problems.set(action, f"cannot {action}: {error}")
        else:
            self._problems.clear(action)
