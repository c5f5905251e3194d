"""The read-only view of a running agent, which is all that queries, probes and metrics get of it."""

from collections.abc import Mapping

from control.agent.backend_choice import BackendChoice
from control.agent.health.progress import Progress
from control.agent.lifecycle import Attempts, Freshness, Lifecycle, Phase
from control.agent.peers import PeerPaths
from control.agent.policy.enforcer import PolicyEnforcer, PolicyReader
from control.agent.programmer import Programmer
from control.agent.startup.options import Options
from control.model.cluster import Cluster
from control.model.objects import Object
from control.sources.source import Source
from dataplane.addresses import Network
from dataplane.backend import BackendReader
from dataplane.cni.ipam import Attachment
from dataplane.cni.pods import AddressUsage, Pods
from dataplane.ebpf.preflight import PreflightError
from dataplane.node.network import NodeNetwork
from dataplane.node.probing.results import PathStatus
from dataplane.problems import Problems
from dataplane.state import LocalNode


class AgentView:
    """What the agent wants and how it fares. Nothing here changes the agent or the kernel.

    The loop changes `cluster` and `network` in place, so whatever iterates over them runs on the loop too.
    """

    def __init__(
        self,
        options: Options,
        lifecycle: Lifecycle,
        attempts: Attempts,
        choice: BackendChoice,
        cluster: Cluster,
        network: NodeNetwork,
        peers: PeerPaths,
        policy: PolicyEnforcer,
        programmer: Programmer,
        pods: Pods,
        progress: Progress,
        source: Source,
        problems: Problems,
    ) -> None:
        self.options, self.cluster, self.network = options, cluster, network
        self.policy: PolicyReader = policy
        self._lifecycle, self._attempts, self._choice = lifecycle, attempts, choice
        self._peers, self._programmer, self._pods = peers, programmer, pods
        self._progress, self._source, self._problems = progress, source, problems

    @property
    def is_ready(self) -> bool:
        """Whether the agent serves pods, and nothing that it does is failing."""
        is_set_up = (
            self._lifecycle.phase is Phase.SERVING and self.policy.is_in_force and self._peers.is_settled
        )
        is_set_up = is_set_up and self._choice.is_alone
        is_failing = self._attempts.any_failing or not self.network.encryption.is_ready
        return is_set_up and self.is_synced and not is_failing

    @property
    def is_synced(self) -> bool:
        return self._lifecycle.is_synced

    @property
    def has_current_network_objects(self) -> bool:
        return self._lifecycle.network_objects is Freshness.CURRENT

    @property
    def has_listed_pods(self) -> bool:
        return self._lifecycle.has_listed_pods

    @property
    def longest_wait(self) -> float:
        """For how many seconds the oldest change has been waiting or failing."""
        return self._progress.longest_wait

    def source_problems(self) -> list[str]:
        return self._source.problems()

    def serves(self, kind: type[Object]) -> bool:
        return self._source.serves(kind)

    def problem_lines(self) -> list[str]:
        return [*self.source_problems(), *self._problems.lines()]

    @property
    def backend(self) -> BackendReader | None:
        return self._choice.backend

    def require_backend(self) -> BackendReader:
        return self._choice.require_backend()

    @property
    def backend_name(self) -> str:
        """The name of the backend that runs, or that is being opened."""
        return self._choice.name

    @property
    def fallback(self) -> PreflightError | None:
        """Why eBPF is not in use, if the agent has fallen back."""
        return self._choice.fallback

    @property
    def local_node(self) -> LocalNode | None:
        """What the backend was last told of this node."""
        return self._programmer.local_node

    def attachments(self) -> list[Attachment]:
        return self._pods.attachments()

    def address_usage(self) -> Mapping[int, AddressUsage]:
        return self._pods.address_usage()

    def probe_status(self, peer: str, pod_cidr: Network) -> PathStatus:
        return self._peers.results.latest(peer, pod_cidr)

    def faulty_peers(self) -> Mapping[str, int]:
        return self._peers.faulty_peers()
