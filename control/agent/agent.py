"""Keeping the node's network equal to what the cluster asks for."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pyroute2 import IPRoute, NetlinkError

from control.agent.health import HealthPorts
from control.agent.loop import Loop, Priority
from control.agent.masquerade import unmasqueraded_networks
from control.agent.options import Options
from control.agent.pods import Pods
from control.model.cluster import Cluster, Delta
from control.model.objects import Changes, Object, ObjectKey
from control.sources.source import Source
from dataplane.backend import Backend
from dataplane.cni.install import install_plugin, write_conflist
from dataplane.cni.protocol import Reply, Request
from dataplane.cni.server import CniServer
from dataplane.errors import DataplaneError
from dataplane.node.monitor import Monitor
from dataplane.node.network import NetworkOptions, NodeNetwork
from dataplane.node.paths import Routing
from dataplane.problems import Problems
from dataplane.state import LocalNode, Peer, PodPort

log = logging.getLogger(__name__)

MAINTENANCE_SECONDS = 2.0
# Changes of the node come in bursts, so a repair waits for the rest.
SETTLE_SECONDS = 0.3
RETRY_SECONDS = 2.0
# For whatever the kernel changes without an event.
AUDIT_SECONDS = 300.0


class Agent:
    """All but `deliver`, `is_ready` and `problem_lines` runs on the loop's thread."""

    def __init__(
        self,
        options: Options,
        loop: Loop,
        source: Source,
        backend: Backend,
        netlink: IPRoute,
        problems: Problems,
    ) -> None:
        self.options, self.loop, self.source, self.backend = options, loop, source, backend
        self._netlink, self._problems = netlink, problems
        self.cluster = Cluster(options.node_name, services=options.services)
        self.network = NodeNetwork(
            netlink,
            NetworkOptions(
                Routing(options.routing), options.vxlan_port, options.vxlan_id, options.uplink, options.mtu
            ),
            problems,
        )
        self._health = HealthPorts(options, self.cluster, loop, problems)
        self.pods = Pods(options.state_dir, self)
        self._cni = CniServer(options.state_dir, self._serve_cni)
        self._pending: dict[ObjectKey, Object | None] | None = None
        self._pending_lock = threading.Lock()
        self._failing: set[str] = set()
        self._own: Peer | None = None  # the last that was known, since a deleted Node's pods run on
        self._local_node: LocalNode | None = None
        self.synced = self._active = self._serves_pods = False

    def start(self) -> None:
        self.pods.adopt()
        install_plugin(self.options.cni_bin_dir)
        self._cni.start()
        self._health.start()
        Monitor(self._netlink, lambda _: self.loop.post(self._repair_soon))
        self.source.start(self.deliver)
        self.loop.post(self._maintain)

    def stop(self) -> None:
        """The kernel goes on forwarding."""
        self._cni.stop()
        self.source.stop()

    @property
    def is_ready(self) -> bool:
        return self._serves_pods and not self._failing

    def problem_lines(self) -> list[str]:
        return [*self.source.problems(), *self._problems.lines()]

    def deliver(self, changes: Changes) -> None:
        """Changes that arrive while the loop is busy fold into one."""
        with self._pending_lock:
            if self._pending is None:
                self._pending = {}
                self.loop.post(self._health.progress.awaiting(self._apply_changes))
            self._pending.update(changes)

    def add_pod(self, port: PodPort) -> None:
        self.backend.add_pod(port)
        self._program(self.cluster.set_pod(port.name, port))

    def remove_pod(self, port: PodPort) -> None:
        self._program(self.cluster.set_pod(port.name, None))
        self.backend.remove_pod(port)

    def _serve_cni(self, request: Request) -> Reply:
        return self.loop.call(lambda: self.pods.handle(request), Priority.CNI)

    def _apply_changes(self) -> None:
        with self._pending_lock:
            changes, self._pending = self._pending or {}, None
        self._program(self.cluster.apply(changes))
        self.synced = True
        self._report_own_node()
        if self.cluster.own_node not in (None, self._own):
            self._own = self.cluster.own_node
            self._reconcile()
        elif self.network.is_incomplete:
            self.loop.after(RETRY_SECONDS, self._reconcile)

    def _program(self, delta: Delta) -> None:
        for subject, problem in delta.problems.items():
            self._problems.set(subject, *filter(None, [problem]))
        if delta.frontends:
            self.backend.update_frontends(delta.frontends)
        self._health.update(delta.health_checks)
        self.network.update_peers(delta.peers)
        if paths := self.network.take_changed_paths():
            self.backend.update_peers(paths)

    def _report_own_node(self) -> None:
        own, name = self.cluster.own_node, self.options.node_name
        lines = []
        if own is None:
            lines.append(f"there is no Node {name}; if this node has another name, give --node-name")
        elif not own.pod_cidrs:
            lines.append(
                f"Node {name} has no pod CIDR: kube-controller-manager assigns one when it runs with "
                "--allocate-node-cidrs=true and --cluster-cidr"
            )
        self._problems.set("own node", *lines)

    def _repair_soon(self) -> None:
        self.loop.after(SETTLE_SECONDS, self._reconcile)

    def _reconcile(self) -> None:
        """Look at the whole node, and mend what differs."""
        if self._own is None:
            return
        with self._attempt("set up the node's network"):
            surroundings = self.network.reconcile(self._own)
            self.network.ensure_sysctls()
            if paths := self.network.take_changed_paths():
                self.backend.update_peers(paths)
            node = surroundings.local_node(unmasqueraded_networks(self.options))
            if node != self._local_node:
                self.backend.set_node(node)
                self._local_node = node
            ranges = self.options.node_port_ranges(self._own)
            self._program(self.cluster.set_addresses(node.addresses, ranges))
            if self._active:
                self.backend.repair()
            else:
                self.backend.activate()
                self._active = True
            self.pods.configure(self._own.pod_cidrs, surroundings.pod_mtu)
            self.pods.repair()
            self._offer_cni()
        self.loop.after(
            RETRY_SECONDS if self._failing or self.network.is_incomplete else AUDIT_SECONDS, self._reconcile
        )

    def _offer_cni(self) -> None:
        """The conflist is what turns the Node ready."""
        if self._own and self._own.pod_cidrs:
            install_plugin(self.options.cni_bin_dir)
            write_conflist(self.options.cni_conf_dir, self.options.state_dir)
            if not self._serves_pods:
                cidrs = ", ".join(map(str, self._own.pod_cidrs))
                log.info("serving pods from %s with the %s backend", cidrs, self.backend.name)
            self._serves_pods = True

    def _maintain(self) -> None:
        self.loop.after(MAINTENANCE_SECONDS, self._maintain)
        with self._attempt("maintain the node"):
            self.pods.maintain()
            self.backend.maintain()
            self.network.ensure_sysctls()
            if self._serves_pods:
                self._offer_cni()

    @contextmanager
    def _attempt(self, action: str) -> Iterator[None]:
        """A failure makes the agent unready until the action succeeds, and ends nothing."""
        try:
            yield
        except (DataplaneError, OSError, NetlinkError) as error:
            self._failing.add(action)
            self._health.progress.undone(action)
            self._problems.set(action, f"cannot {action}: {error}")
        else:
            self._failing.discard(action)
            self._health.progress.done(action)
            self._problems.clear(action)
