"""The agent: its parts, wired together. Each part gets what it uses through its constructor.

The work happens on the loop's thread, in four places:

    changes.py       follows the cluster's objects
    cni/handler.py   answers the container runtime
    reconciler.py    sets the node up, and repairs it
    maintenance.py   does what is due every two seconds

programmer.py hands their changes to the backend, and lifecycle.py has the phases that they go by.
"""

import time
from collections.abc import Callable

from pyroute2 import IPRoute

from control.agent.api.queries import queries_of
from control.agent.backend_choice import BackendChoice
from control.agent.changes import ChangeFollower
from control.agent.cni.handler import CniHandler
from control.agent.cni.recovery import PodRecovery
from control.agent.dns import Dns
from control.agent.encryption import EncryptionFollower
from control.agent.flows.dispatch import Flows
from control.agent.flows.formatter import Formatter
from control.agent.graph.naming import EdgeNamer
from control.agent.graph.recorder import GraphRecorder
from control.agent.health.ports import HealthPorts
from control.agent.health.servers import HealthServers
from control.agent.lifecycle import Attempts, Lifecycle
from control.agent.loop import Loop
from control.agent.maintenance import Maintenance
from control.agent.metrics.collector import AgentMetrics
from control.agent.metrics.events import EventMetrics
from control.agent.outage.api_access import ApiAccess
from control.agent.outage.last_known import LastKnown
from control.agent.peers import PeerPaths
from control.agent.policy.domain_names import DomainNames
from control.agent.policy.enforcer import PolicyEnforcer
from control.agent.policy.learned_file import LearnedFile
from control.agent.programmer import Programmer
from control.agent.reconciler import Reconciler
from control.agent.startup.inputs import Inputs
from control.agent.startup.options import Options
from control.agent.startup.sequence import StartupSequence
from control.agent.view import AgentView
from control.defaults import LEARNED_FILE
from control.model.cluster import Cluster
from dataplane.cni.pods import Pods
from dataplane.node.encryption.encryption import EncryptionOptions
from dataplane.node.encryption.plan import Mode
from dataplane.node.firewall.check import FirewallCheck
from dataplane.node.network import NetworkOptions, NodeNetwork
from dataplane.node.paths import Routing


class Agent:
    """Builds the parts, and starts and stops them. No part knows the agent."""

    def __init__(
        self, options: Options, loop: Loop, inputs: Inputs, iproute: IPRoute, health_servers: HealthServers
    ) -> None:
        problems, access, progress = inputs.problems, inputs.access, health_servers.progress
        lifecycle = Lifecycle(needs_policy_objects=options.network_policy != "off")
        attempts, events = Attempts(problems, progress), EventMetrics()

        # The desired state, beginning with what an earlier agent saved.
        cluster = Cluster(
            options.node_name, options.limits, services=options.services, clock=time.monotonic_ns
        )
        api = ApiAccess(options, cluster, access.reachability, problems)
        last_known = LastKnown(options, access.source, access.is_stalled, problems)
        cluster.names.restore_local_pods(last_known.recall_local_pods())

        # The parts that carry it out.
        choice = BackendChoice(options, loop, lifecycle, iproute, problems, access.announce_fallback)
        dns = Dns(options, cluster)
        domain_names = DomainNames(LearnedFile(options.state_dir / LEARNED_FILE, problems), dns.given_to)
        policy = PolicyEnforcer(options, lifecycle, cluster, problems, access.announce_faults, domain_names)
        flows = Flows(
            options, Formatter(options.node_name, cluster.names, dns.name_for, policy.rule_named), problems
        )
        network = NodeNetwork(iproute, _network_options(options), problems)
        peers = PeerPaths(loop, lifecycle, choice, network, problems)
        encryption = EncryptionFollower(loop, network.encryption, peers, access.publish_key, problems)
        health = HealthPorts(options, cluster, loop, problems, health_servers)
        programmer = Programmer(
            lifecycle, choice, cluster, peers, policy, dns, flows, health, last_known, problems
        )
        pods = Pods(options.state_dir, options.limits, programmer, options.pod_link)
        recovery = PodRecovery(options, pods, network, problems, access.replace_pods)

        # The parts that decide when.
        cni = CniHandler(options, loop, lifecycle, choice, pods, policy, events, access.announce_serving)
        reconciler = Reconciler(
            options, loop, lifecycle, attempts, choice, cluster, network, peers, encryption, policy,
            programmer, pods, cni, inputs.non_masquerade, problems,
        )  # fmt: skip
        maintenance = Maintenance(
            options, loop, attempts, choice, reconciler, pods, recovery, cni, policy, dns, flows,
            FirewallCheck(problems), last_known, problems,
        )  # fmt: skip
        startup = StartupSequence(
            options, loop, iproute, lifecycle, attempts, choice, cluster.names, programmer, pods, recovery,
            policy, cni, health, reconciler, maintenance,
        )  # fmt: skip
        self.changes = ChangeFollower(
            loop, lifecycle, choice, cluster, programmer, policy, recovery, api, reconciler, startup,
            progress, events,
        )  # fmt: skip

        # What the agent shows of itself.
        self.view = AgentView(
            options, lifecycle, attempts, choice, cluster, network, peers, policy, programmer, pods,
            progress, access.source, problems,
        )  # fmt: skip
        self.metrics = AgentMetrics(self.view, events, flows, dns)
        namer = EdgeNamer(options.node_name, cluster.names, dns.name_for, policy.rule_named)
        graph = GraphRecorder(self.view, namer, self.metrics.add_edges, problems)
        self.queries = queries_of(self.view, loop, flows, graph, dns, access.list_foreign_policies)

        self._startup, self._maintenance, self._cni = startup, maintenance, cni
        self._last_known, self._flows, self._graph = last_known, flows, graph
        self._domain_names = domain_names

    def start(self, await_compiler: Callable[[], None] | None) -> None:
        """Start reading the cluster, and queue the first tasks."""
        self._startup.start(await_compiler)
        self._last_known.start(self.changes)
        self.changes.start()
        self._graph.start()

    def stop(self) -> None:
        """Stop the threads that write files or take calls. The kernel goes on forwarding."""
        self._cni.stop()
        self._last_known.stop()
        self._flows.stop()
        self._graph.stop()
        self._domain_names.save()

    @property
    def has_lost_state_dir(self) -> bool:
        return self._maintenance.has_lost_state_dir


def _network_options(options: Options) -> NetworkOptions:
    encryption = EncryptionOptions(Mode(options.encryption), options.wireguard_port, options.cluster_cidrs)
    routing = Routing(options.routing)
    return NetworkOptions(routing, options.vxlan_port, options.vxlan_id, options.mtu, encryption)
