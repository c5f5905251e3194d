"""Keeping the node's network equal to what the cluster asks for."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from pyroute2 import IPRoute, NetlinkError

from control.agent.backend_choice import BackendChoice
from control.agent.dns import Dns
from control.agent.flows import Flows
from control.agent.health.ports import HealthPorts
from control.agent.health.servers import HealthServers
from control.agent.loop import Loop, Priority
from control.agent.metrics.events import EventMetrics
from control.agent.outage.api_access import ApiAccess
from control.agent.outage.last_known import LastKnown
from control.agent.pod_recovery import PodRecovery
from control.agent.policy import PolicyEnforcer
from control.agent.reachability import Reachability
from control.agent.startup.inputs import Inputs
from control.agent.startup.options import Options
from control.model.cluster import Cluster, Delta
from control.model.names import UNKNOWN_NAMESPACE, Name
from control.model.objects import Changes, Object, ObjectKey
from control.state_dir import has_lock_and_sockets
from dataplane import overflows
from dataplane.backend import Backend
from dataplane.cni.install import install_plugin, write_conflist
from dataplane.cni.pods import Pods
from dataplane.cni.protocol import CniReply, CniRequest, Command, ErrorCode
from dataplane.cni.server import CniServer
from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl
from dataplane.kernel.links import link_exists
from dataplane.node.firewall.check import FirewallCheck
from dataplane.node.host_links import read_host_links
from dataplane.node.monitor import OTHERS_ROUTES, WHOLE_NODE, Monitor
from dataplane.node.network import NetworkOptions, NodeConfig, NodeNetwork
from dataplane.node.paths import Routing
from dataplane.node.removal import pod_links
from dataplane.state import LocalNode, Peer, PodPort

log = logging.getLogger(__name__)

MAINTENANCE_SECONDS = 2.0
# Changes of the node come in bursts, so a repair waits for the rest.
SETTLE_SECONDS = 0.3
ROUTES_SHARE_OF_A_CORE = 0.03  # a routing daemon may change routes all the time
RETRY_SECONDS = 2.0
LONGEST_PAUSE_BETWEEN_LOADS = 120.0  # compiling is costly
EXEMPTIONS_SECONDS = 1.0
# For whatever the kernel changes without an event.
AUDIT_SECONDS = 300.0
# The kubelet's watch and ours hear of a new pod at about the same time.
POD_OBJECT_SECONDS = 0.5
POD_OBJECT_POLL_SECONDS = 0.01
# Fewer than during the start, or megabytes of garbage wait for each collection.
OBJECTS_BETWEEN_COLLECTIONS = 2000


class Agent:
    """Runs on the loop's thread.

    But any may use `deliver`, `note_complete`, `_repair_at_once`, `is_ready` and `problem_lines`.
    It is `synced` once the source has given the Nodes and Services. Before, it may act on the last known.
    """

    def __init__(
        self, options: Options, loop: Loop, inputs: Inputs, netlink: IPRoute, health: HealthServers
    ) -> None:
        origin = inputs.origin
        self.options, self.loop, self.source = options, loop, origin.source
        self._exemptions, self._netlink = inputs.exemptions, netlink
        self._announce_serving = origin.announce_serving
        self._problems = problems = inputs.problems
        self.choice = BackendChoice(options, netlink, problems, origin.announce_fallback)
        self._firewall = FirewallCheck(problems)
        self.cluster = Cluster(
            options.node_name, options.limits, services=options.services, clock=time.monotonic_ns
        )
        self._api = ApiAccess(options, self.cluster, origin.reach, problems)
        self._last_known = LastKnown(options, origin.source, origin.is_stalled, problems)
        self.cluster.names.restore_local_pods(self._last_known.recall_local_pods())
        self.policy = PolicyEnforcer(options, self.cluster, problems, origin.announce_faults)
        self.flows = Flows(options, self.cluster.names, problems)
        self.dns = Dns(options)
        self.flows.formatter.dns_names = self.dns.name_for
        self.flows.formatter.rule_named = self.policy.rule_named
        self.network = NodeNetwork(
            netlink,
            NetworkOptions(Routing(options.routing), options.vxlan_port, options.vxlan_id, options.mtu),
            problems,
        )
        self.reachability = Reachability(loop, self.network, problems, self._pass_on_paths)
        self._health = HealthPorts(options, self.cluster, loop, problems, health)
        self.progress, self.events = self._health.progress, EventMetrics()
        self.pods = Pods(options.state_dir, options.limits, self)
        self._recovery = PodRecovery(options, self.pods, self.source, problems)
        self.has_lost_state_dir = False
        self._cni = CniServer(options.state_dir, options.limits, self._serve_cni)
        self._pending: dict[ObjectKey, Object | None] | None = None
        self._pending_lock = threading.Lock()
        self._source_has_delivered = self._knows_cluster = False
        self._failing: set[str] = set()
        self._own: Peer | None = None  # the last that was known, since a deleted Node's pods run on
        self._local_node: LocalNode | None = None
        self._informed: Backend | None = None
        self._disturbed_places: set[int] = set()
        self._pause_between_loads = RETRY_SECONDS
        self._reconcile_seconds = 0.0
        self.synced = self._has_begun = self._active = self._serves_pods = False

    def start(self, await_compiler: Callable[[], None] | None) -> None:
        """While a compiler runs, the loop is free to translate the cluster."""

        def begin_when_compiled(wait: Callable[[], None]) -> None:
            wait()
            self.loop.post(self._begin)

        if await_compiler:
            threading.Thread(target=begin_when_compiled, args=(await_compiler,), daemon=True).start()
        elif not self.options.rules_out_ipv6:  # else nothing may change until the Node shows its families
            self.loop.post(self._begin)
        self._last_known.start(self)
        self.loop.post(self._keep_api_reachable)

    def stop(self) -> None:
        """The kernel goes on forwarding."""
        self._cni.stop()
        self._last_known.stop()
        self.flows.stop()

    @property
    def backend(self) -> Backend:
        if self.choice.backend is None:
            raise DataplaneError("the agent has no backend yet; `dpctl status` says why")
        return self.choice.backend

    @property
    def local_node(self) -> LocalNode | None:
        """What the backend was last told of this node."""
        return self._local_node

    @property
    def is_ready(self) -> bool:
        is_set_up = self._serves_pods and self.policy.is_in_force and self.reachability.is_settled
        return is_set_up and self.synced and self.policy.is_synced and not self._failing

    def problem_lines(self) -> list[str]:
        return [*self.source.problems(), *self._problems.lines()]

    def deliver(self, changes: Changes, *, is_current: bool) -> None:
        """Changes that arrive while the loop is busy fold into one."""
        with self._pending_lock:
            if self._pending is None:
                self._pending = {}
                self.loop.post(self._health.progress.awaiting(self._apply_changes))
            self._pending.update(changes)
            self._source_has_delivered |= is_current
        if times := self.events.trigger_times(changes):  # the loop comes to this after the changes
            self.loop.post(partial(self.events.count_programmed, times))

    def note_complete(self, *, is_current: bool) -> None:
        self.loop.post(partial(self._note_objects_complete, is_current=is_current))

    def add_pod(self, port: PodPort) -> None:
        self.backend.add_pod(port)
        if pod := self.pods.attachment_on(port.name):
            name = Name(pod.pod_namespace, pod.pod_name)
            if not pod.is_identified:
                name = Name(UNKNOWN_NAMESPACE, port.name)
            self.cluster.names.set_local_pod(port.name, name, port.addresses, pod.pod_uid)
            self._keep_local_pods()
            self.policy.add_pod(port.name, pod.veth.netns)
        self._program(self.cluster.set_pod(port.name, port))

    def remove_pod(self, port: PodPort) -> None:
        self._program(self.cluster.set_pod(port.name, None))
        self.backend.remove_pod(port)
        self.dns.forget_pod(port.addresses)
        self.cluster.names.set_local_pod(port.name, None)
        self._keep_local_pods()
        self.policy.remove_pod(port.name)

    def _keep_local_pods(self) -> None:
        self._last_known.keep_local_pods(self.cluster.names.take_local_changes())

    def _keep_api_reachable(self) -> None:
        self.loop.after(MAINTENANCE_SECONDS, self._keep_api_reachable)
        self._follow_api()
        if not self._active:
            self._api.clear_the_way(self.choice.backend)

    def _follow_api(self) -> None:
        delta = self._api.follow()
        if delta != Delta():
            self._program(delta)

    def _begin(self) -> None:
        self._has_begun = True
        Monitor(
            self._netlink,
            self.network,
            lambda place: self.loop.post(lambda: self._note_disturbance(place)),
            lambda link: self._repair_at_once(lambda backend: backend.repair_hooks(link)),
        )
        self._open_backend()
        self._health.start()

    def _open_backend(self) -> None:
        with self._attempt("update the datapath"):
            self.choice.open()
        if self.choice.backend is None:
            self.loop.after(self._pause_between_loads, self._open_backend)
            self._pause_between_loads = min(2 * self._pause_between_loads, LONGEST_PAUSE_BETWEEN_LOADS)
            return
        self._inform_backend()
        self.pods.adopt()
        self._recovery.identify()
        self.cluster.names.forget_restored_pods()
        self._keep_local_pods()
        self.policy.note_pods_adopted()
        install_plugin(self.options.cni_bin_dir)
        self._cni.start()
        self.loop.post(self._maintain)
        if self.options.masquerade_config:
            self._follow_exemptions()
        if self._knows_cluster:
            self.loop.post(self._reconcile)

    def _inform_backend(self) -> None:
        """Tell a backend that is new all that is known."""
        if (backend := self.backend) is self._informed:
            return
        self.flows.observe(backend.observer)
        self.dns.use(backend)
        backend.watch_tables(partial(self._repair_at_once, lambda backend: backend.repair_tables()))
        for attachment in self.pods.attachments():
            backend.add_pod(attachment.port)
        frontends = {key: won.frontend for key, won in self.cluster.exposures.winners().items()}
        backend.update_frontends(frontends, dict.fromkeys(self.cluster.cluster_ips(), True))
        backend.update_peers(self.network.paths)
        self.policy.use(backend)
        self._informed, self._local_node, self._active = backend, None, False

    def _serve_cni(self, request: CniRequest) -> CniReply:
        answer = partial(self._answer_cni, request, time.monotonic() + POD_OBJECT_SECONDS)
        while (reply := self.loop.call(answer, Priority.CNI)) is None:
            time.sleep(POD_OBJECT_POLL_SECONDS)
        self.events.count_cni(request.command, failed=reply.error is not None)
        return reply

    def _answer_cni(self, request: CniRequest, patient_until: float) -> CniReply | None:
        """None while the pod's object is worth waiting for."""
        is_add = request.command is Command.ADD
        if is_add and not (self.synced and self.policy.is_synced):
            message = "the agent has not read the cluster's policies yet; try again later"
            return CniReply.failure(ErrorCode.TRY_AGAIN_LATER, message)
        if is_add and time.monotonic() < patient_until and self.policy.would_guess(request):
            return None
        return self.pods.handle(request)

    def _note_objects_complete(self, *, is_current: bool) -> None:
        self.policy.note_objects_complete(is_current=is_current)
        self._reconcile()
        gc.freeze()  # or full collections walk the whole cluster, and hold a change up for as long
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)

    def _apply_changes(self) -> None:
        with self._pending_lock:
            changes, self._pending = self._pending or {}, None
            is_current = self._source_has_delivered
        self._follow_api()
        self._program(self.cluster.apply(changes))
        self._keep_local_pods()
        self.policy.apply(changes)
        self._recovery.apply(changes)
        self._api.remember()
        self.synced, self._knows_cluster = is_current, True
        self._report_own_node()
        own = self.cluster.own_node
        # A Node that is registered again has no pod CIDR at first, and its pods run on.
        if own and own != self._own and (own.pod_cidrs or not pod_links()):
            self.options.require_fit(own)
            self._own = own
            if self.options.rules_out_ipv6 and not self._has_begun and own.pod_cidrs:
                self._begin()
            self._reconcile()
        elif self.network.is_incomplete:
            self.loop.after(RETRY_SECONDS, self._reconcile)

    def _program(self, delta: Delta) -> None:
        for subject, problem in delta.problems.items():
            self._problems.set(subject, *filter(None, [problem]))
        backend = self.choice.backend  # one that opens later is told everything then
        if backend and (delta.frontends or delta.cluster_ips):
            backend.update_frontends(delta.frontends, delta.cluster_ips)
        if self._knows_cluster:
            self.dns.set_cluster_servers(self.cluster.dns_servers)
        self._health.update(delta.health_checks)
        self.network.update_peers(delta.peers)
        self._pass_on_paths()

    def _pass_on_paths(self) -> None:
        if (backend := self.choice.backend) and (paths := self.network.take_changed_paths()):
            backend.update_peers(paths)
        if self._active:
            self.reachability.follow_network()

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

    def _repair_at_once(self, repair: Callable[[Backend], None]) -> None:
        """For what packets could get past. The usual repairs follow, and report a failure."""

        def task() -> None:
            if self._active:
                with suppress(DataplaneError, OSError, NetlinkError):
                    repair(self.backend)

        self.loop.post(task, Priority.REPAIR)

    def _note_disturbance(self, place: int) -> None:
        if place == OTHERS_ROUTES:
            self.loop.after(
                max(SETTLE_SECONDS, self._reconcile_seconds / ROUTES_SHARE_OF_A_CORE), self._reconcile
            )
            return
        self._disturbed_places.add(place)
        self.loop.after(SETTLE_SECONDS, self._repair_if_disturbed)

    def _repair_if_disturbed(self) -> None:
        places, self._disturbed_places = self._disturbed_places, set()
        if WHOLE_NODE in places or any(map(link_exists, places)):
            self._reconcile()

    def _follow_exemptions(self) -> None:
        self.loop.after(EXEMPTIONS_SECONDS, self._follow_exemptions)
        if self._exemptions.follow():
            log.info("followed a change of %s", self.options.masquerade_config)
            self._reconcile()

    def _reconcile(self) -> None:
        """Look at the whole node, and mend what differs. One part's failure holds up no other."""
        if self._own is None or self.choice.backend is None:
            return
        started = time.thread_time()
        with self._attempt("set up the node's network"):
            host_links = read_host_links(self._own, self.options.uplink)
            with self._attempt("use the node's links"):
                self.choice.check_links(host_links)
            self.network.reconcile(self._own, host_links)
        self._ensure_forwarding()
        if node_config := self.network.node_config:
            with self._attempt("program the datapath"):
                self._drive_backend(node_config)
            self.pods.repair()
            if self._active:
                self.reachability.follow_network()
                with self._attempt("serve pods"):
                    self.pods.configure(
                        node_config.own.pod_cidrs, node_config.pod_link_mtu, node_config.pod_mtu
                    )
                    self._offer_cni()
        log.debug("looked the node over")
        self._reconcile_seconds = time.thread_time() - started
        is_unfinished = self._failing or self.network.is_incomplete or self.policy.is_failing
        self.loop.after(RETRY_SECONDS if is_unfinished else AUDIT_SECONDS, self._reconcile)

    def _drive_backend(self, node_config: NodeConfig) -> None:
        self._inform_backend()
        node = node_config.local_node(self._exemptions.networks)
        ranges = self.options.node_port_ranges(node_config.own)
        self._program(self.cluster.set_addresses(node.addresses, ranges))
        if node != self._local_node:
            self.backend.set_node(node)
            self._local_node = node
        if self._active:
            self.backend.repair()
        elif self.backend.awaits_policy:
            return
        elif self.choice.activate(self.backend):
            self._active = True
        else:
            self._drive_backend(node_config)
        if self.policy.is_in_force:  # until then, the other backend's rules are the only ones
            self.choice.clear_other()

    def _ensure_forwarding(self) -> None:
        with self._attempt("set sysctls"):
            self.network.ensure_sysctls({key.address.version for key in self.cluster.api_exposures})

    def _offer_cni(self) -> None:
        """The conflist is what turns the Node ready."""
        if self._own and self._own.pod_cidrs:
            install_plugin(self.options.cni_bin_dir)
            write_conflist(self.options.cni_conf_dir, self.options.state_dir)
            if not self._serves_pods:
                cidrs = ", ".join(map(str, self._own.pod_cidrs))
                log.info("serving pods from %s with the %s backend", cidrs, self.backend.name)
                self._announce_serving()
            self._serves_pods = True

    def _maintain(self) -> None:
        self.loop.after(MAINTENANCE_SECONDS, self._maintain)
        with self._attempt("maintain the datapath"):
            self.pods.maintain()
            self._recovery.maintain(self.network.peers.values())
            self.backend.maintain()
            if denials := self.policy.maintain():
                self.flows.deliver(denials)
            self.dns.maintain()
        self._ensure_forwarding()
        self._firewall.run()
        self._problems.set("overflows", *overflows.recent_messages())
        if self._serves_pods:
            with self._attempt("keep the CNI files in place"):
                self._offer_cni()
        sysctl.ensure_overrides_saved()
        if not has_lock_and_sockets(self.options.state_dir):
            log.warning("starting afresh, as someone has emptied %s", self.options.state_dir)
            self._last_known.save_anew()
            self.has_lost_state_dir = True
            self.loop.stop()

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
