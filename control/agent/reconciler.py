"""Reconciling: reading the whole node, and mending what differs from the desired state.

It runs when the own Node changes, when someone else changes the node's network, and every few minutes.
Changes of Services, peers and pods do not need it: see changes.py.
"""

import logging
import time
from dataclasses import dataclass, field
from functools import partial

from pyroute2 import IPRoute

from control.agent.backend_choice import BackendChoice
from control.agent.cni.handler import CniHandler
from control.agent.encryption import EncryptionFollower
from control.agent.lifecycle import Attempts, Lifecycle, Phase
from control.agent.loop import Loop
from control.agent.masquerade.cidrs import NonMasqueradeCidrs
from control.agent.peers import PeerPaths
from control.agent.policy.enforcer import PolicyEnforcer
from control.agent.programmer import Programmer
from control.agent.startup.options import Options
from control.model.cluster import Cluster
from dataplane.backend import Suspect, UnhookedLink
from dataplane.cni.pods import Pods
from dataplane.kernel.links import link_exists
from dataplane.node.host_links import read_host_links
from dataplane.node.monitor import OTHERS_ROUTES, WHOLE_NODE, Monitor
from dataplane.node.network import NodeConfig, NodeNetwork
from dataplane.node.removal import pod_links
from dataplane.problems import Problems
from dataplane.state import Peer

log = logging.getLogger(__name__)

SETTLE_SECONDS = 0.3  # changes of the node come in bursts, so a repair waits for the rest
RETRY_SECONDS = 2.0
_AUDIT_SECONDS = 300.0  # for whatever the kernel changes without an event
_ROUTES_SHARE_OF_A_CORE = 0.03  # a routing daemon may change routes all the time
_MASQUERADE_CONFIG_SECONDS = 1.0


@dataclass(eq=False)
class Reconciler:
    """Sets the node up and keeps it so. Its first full success makes the agent ACTIVE, and then SERVING."""

    options: Options
    loop: Loop
    lifecycle: Lifecycle
    attempts: Attempts
    choice: BackendChoice
    cluster: Cluster
    network: NodeNetwork
    peers: PeerPaths
    encryption: EncryptionFollower
    policy: PolicyEnforcer
    programmer: Programmer
    pods: Pods
    cni: CniHandler
    non_masquerade: NonMasqueradeCidrs
    problems: Problems
    _own: Peer | None = field(default=None, init=False)  # the last known: a deleted Node's pods run on
    _changed_links: set[int] = field(default_factory=set, init=False)
    _cpu_seconds: float = field(default=0.0, init=False)  # of the last run

    def reconcile(self) -> None:
        """Look at the whole node, and mend what differs. One part's failure holds up no other."""
        if (own := self._own) is None or self.choice.backend is None:
            return
        started = time.thread_time()
        with self.attempts.to("set up the node's network"):
            host_links = read_host_links(own, self.options.uplink)
            with self.attempts.to("use the node's links"):
                self.choice.check_links(host_links)
            has_nat = self.choice.name == "netlink" or not self.options.services
            self.network.reconcile(own, host_links, self.cluster.api_guard.addresses, has_nat=has_nat)
        self.ensure_forwarding()
        if config := self.network.node_config:
            with self.attempts.to("program the datapath"):
                self._reconcile_backend(config)
            self.pods.upkeep.repair()
            if self.lifecycle.phase >= Phase.ACTIVE:
                self.peers.update_probes()
                self.encryption.follow(on_damage=self.reconcile)
                with self.attempts.to("serve pods"):
                    self.pods.configure(config.own.pod_cidrs, config.pod_link_mtu, config.pod_mtu)
                    self.follow_gso_limits()
                    self.cni.offer(own.pod_cidrs)
        log.debug("looked the node over")
        self._cpu_seconds = time.thread_time() - started
        is_unfinished = self.attempts.any_failing or self.network.is_incomplete or self.policy.is_failing
        self.loop.after(RETRY_SECONDS if is_unfinished else _AUDIT_SECONDS, self.reconcile)

    def retry_if_incomplete(self) -> None:
        """Reconcile soon if a write has failed, or if the routes must make way for another API server."""
        network = self.network
        if network.is_incomplete or network.encryption.is_in_pod_range(self.cluster.api_guard.addresses):
            self.loop.after(RETRY_SECONDS, self.reconcile)

    def take_own_node(self) -> Peer | None:
        """Follow the model's own Node. Returns it if it has changed, so that the node needs reconciling."""
        own = self.cluster.own_node
        self.problems.set("own node", *_faults_of(own, self.options.node_name))
        # A Node that is registered again has no pod CIDR at first, and its pods run on.
        if own is None or own == self._own or (not own.pod_cidrs and pod_links()):
            return None
        self.options.require_fit(own)
        self._own = own
        return own

    def ensure_forwarding(self) -> None:
        with self.attempts.to("set sysctls"):
            self.network.ensure_sysctls({key.address.version for key in self.cluster.api_exposures})

    def follow_gso_limits(self) -> None:
        """Have pods follow the uplinks' GSO limits, which change without a kernel event."""
        if self.lifecycle.phase >= Phase.ACTIVE:
            self.pods.upkeep.set_gso_limits(self.network.read_gso_limits())

    def watch_node(self, iproute: IPRoute) -> None:
        """From now on, reconcile when someone else changes the node's network."""
        Monitor(
            iproute,
            self.network,
            lambda place: self.loop.post(partial(self._note_outside_change, place)),
            lambda ifindex: self.choice.repair_soon(UnhookedLink(ifindex)),
        )

    def follow_masquerade_config(self) -> None:
        self.loop.after(_MASQUERADE_CONFIG_SECONDS, self.follow_masquerade_config)
        if self.non_masquerade.follow():
            log.info("followed a change of %s", self.options.masquerade_config)
            self.reconcile()

    def _reconcile_backend(self, config: NodeConfig) -> None:
        self.programmer.inform_new_backend(self.pods.attachments())
        self.programmer.observe_flows()
        node = config.local_node(self.non_masquerade.networks)
        ranges = self.options.node_port_ranges(config.own)
        self.programmer.apply(self.cluster.set_addresses(node.addresses, ranges))
        self.programmer.set_node(node)
        backend = self.choice.require_backend()
        if self.lifecycle.phase >= Phase.ACTIVE:
            backend.repair(Suspect.EVERYTHING)
        elif backend.awaits_policy:
            return
        elif self.choice.activate():
            self.lifecycle.enter(Phase.ACTIVE)
        else:  # the agent has fallen back, and the new backend knows nothing yet
            self._reconcile_backend(config)
        if self.policy.is_in_force:  # until then, the other backend's rules are the only ones
            self.choice.remove_other_backend(self.policy.inherit_learned)

    def _note_outside_change(self, scope: int) -> None:
        if scope == OTHERS_ROUTES:
            self.loop.after(max(SETTLE_SECONDS, self._cpu_seconds / _ROUTES_SHARE_OF_A_CORE), self.reconcile)
        else:
            self._changed_links.add(scope)
            self.loop.after(SETTLE_SECONDS, self._reconcile_unless_links_are_gone)

    def _reconcile_unless_links_are_gone(self) -> None:
        """A pod that ends loses its routes just before its link, which is no damage."""
        places, self._changed_links = self._changed_links, set()
        if WHOLE_NODE in places or any(map(link_exists, places)):
            self.reconcile()


def _faults_of(own: Peer | None, name: str) -> list[str]:
    if own is None:
        return [f"there is no Node {name}; if this node has another name, give --node-name"]
    if not own.pod_cidrs:
        return [
            f"Node {name} has no pod CIDR: kube-controller-manager assigns one when it runs with "
            "--allocate-node-cidrs=true and --cluster-cidr"
        ]
    return []
