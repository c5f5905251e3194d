"""The one way from the desired state into the backend."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from control.agent.backend_choice import BackendChoice
from control.agent.dns import Dns
from control.agent.flows.dispatch import Flows
from control.agent.health.ports import HealthPorts
from control.agent.lifecycle import Freshness, Lifecycle
from control.agent.outage.last_known import LastKnown
from control.agent.peers import PeerPaths
from control.agent.policy.enforcer import PolicyEnforcer
from control.model.cluster import Cluster, Delta
from control.model.names import UNKNOWN_NAMESPACE, Name
from dataplane.backend import Backend
from dataplane.cni.ipam import Attachment
from dataplane.problems import Problems
from dataplane.state import LocalNode


@dataclass(eq=False)
class Programmer:
    """Hands each change of the model, of a local pod or of the node to the parts that carry it out."""

    lifecycle: Lifecycle
    choice: BackendChoice
    cluster: Cluster
    peers: PeerPaths
    policy: PolicyEnforcer
    dns: Dns
    flows: Flows
    health: HealthPorts
    last_known: LastKnown
    problems: Problems
    local_node: LocalNode | None = field(default=None, init=False)
    """What the backend was last told of this node."""
    _informed: Backend | None = field(default=None, init=False)

    def apply(self, delta: Delta) -> None:
        """Carry out a change of the model."""
        for subject, problem in delta.problems.items():
            self.problems.set(subject, *filter(None, [problem]))
        if self.lifecycle.network_objects is not Freshness.UNREAD:
            self.dns.follow_servers()  # before pods can reach a new server, so that its first replies count
        backend = self.choice.backend  # one that opens later is told everything then
        if backend and (delta.frontends or delta.cluster_ips):
            backend.update_frontends(delta.frontends, delta.cluster_ips)
        self.health.update(delta.health_checks)
        self.peers.update(delta.peers)

    def set_node(self, node: LocalNode) -> None:
        if node != self.local_node:
            self.choice.require_backend().set_node(node)
            self.local_node = node

    def add_pod(self, pod: Attachment) -> None:
        """Give a pod its forwarding, its name in flow records, its policy and its host ports."""
        link = pod.link
        self.choice.require_backend().add_pod(link)
        name = (
            Name(pod.pod_namespace, pod.pod_name) if pod.is_identified else Name(UNKNOWN_NAMESPACE, link.name)
        )
        self.cluster.names.set_local_pod(link.name, name, link.addresses, pod.pod_uid)
        self.save_local_pods()
        self.policy.add_pod(link.name, pod.veth.netns)
        self.apply(self.cluster.set_pod(link.name, link))

    def remove_pod(self, pod: Attachment) -> None:
        link = pod.link
        self.apply(self.cluster.set_pod(link.name, None))
        self.choice.require_backend().remove_pod(link)
        self.dns.forget_pod(link.addresses)
        self.cluster.names.set_local_pod(link.name, None)
        self.save_local_pods()
        self.policy.remove_pod(link.name)

    def save_local_pods(self) -> None:
        """Save the Pod objects of the local pods for the next agent, since a pod may outlive its object."""
        self.last_known.keep_local_pods(self.cluster.names.take_local_changes())

    def inform_new_backend(self, pods: Iterable[Attachment]) -> None:
        """If the backend has just been opened, at the start or by a fallback, tell it all that is known."""
        if (backend := self.choice.require_backend()) is self._informed:
            return
        self.dns.use(backend)
        for pod in pods:
            backend.add_pod(pod.link)
        frontends = {key: won.frontend for key, won in self.cluster.exposures.winners().items()}
        backend.update_frontends(frontends, dict.fromkeys(self.cluster.cluster_ips(), True))
        backend.update_peers(self.peers.paths)
        self.policy.use(backend)
        self._informed, self.local_node = backend, None

    def observe_flows(self) -> None:
        """Start the backend's observer. It ends the flows of unknown pods, so all must be adopted by now."""
        self.flows.observe(self.choice.require_backend().observer)
