"""A whole cluster: nodes with agents, their pods, and a source of Kubernetes objects."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from signal import SIGKILL
from typing import Protocol

from control.lab.host import LabError
from control.lab.manifests import ManifestFolder
from control.lab.node import READY_TIMEOUT, Node
from control.lab.objects import Manifest
from control.lab.pod import Json, Pod
from control.lab.topology import Topology

_MAX_NODES = 99  # a node's number is part of its addresses

# Changes a new node before its agent starts.
Shape = Callable[[Topology, Node], object]


class ObjectStore(Protocol):
    """Where a lab's Kubernetes objects are kept, and its agents read them."""

    def apply(self, *manifests: Manifest) -> object: ...

    def delete(self, *manifests: Manifest) -> object: ...


class Lab:
    """A cluster of network namespaces, whose agents read a folder of manifests.

    Entering builds the cluster and waits for its agents, unless `agents` is false.
    """

    def __init__(
        self,
        nodes: int = 3,
        families: Sequence[int] = (4, 6),
        agent_args: Sequence[str] = (),
        mtu: int = 1500,
        *,
        agents: bool = True,
        manifests_dir: Path | None = None,
        far_nodes: Collection[int] = (),
        shapes: Sequence[Shape] = (),
    ) -> None:
        if not 1 <= nodes <= _MAX_NODES:
            raise LabError(f"a lab has 1 to {_MAX_NODES} nodes, not {nodes}")
        self.families = tuple(families)
        self.nodes: list[Node] = []
        self.pods: list[Pod] = []
        self._node_count = nodes
        self._agent_args = list(agent_args)
        self._mtu = mtu
        self._far_nodes = far_nodes
        self._shapes = shapes
        self._with_agents = agents
        self._manifests_dir = manifests_dir

    def __enter__(self) -> "Lab":
        with ExitStack() as stack:
            self.topology = stack.enter_context(closing(Topology(self.families, self._mtu)))
            self.outside = self.topology.outside
            self.internet = self.topology.internet
            self._store = self._open_store(stack)
            stack.callback(self._kill_agents)
            for _ in range(self._node_count):
                self.add_node()
            if self._with_agents:
                self.start_agents()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def manifests_dir(self) -> Path:
        return self._manifests_dir or self.topology.directory / "manifests"

    def apply(self, *manifests: Manifest) -> None:
        for manifest in manifests:
            self._store.apply(manifest)

    def delete(self, *manifests: Manifest) -> None:
        self._store.delete(*manifests)

    def add_node(self) -> Node:
        """Join one more node, whose agent is not started."""
        number = len(self.nodes) + 1
        node = Node(self.topology, number, far=number in self._far_nodes)
        for shape in self._shapes:
            shape(self.topology, node)
        node.agent_args = [self._source_flag(), *self._agent_args]
        self.nodes.append(node)
        self.apply(node.manifest())
        return node

    def start_agents(self, timeout: float = READY_TIMEOUT) -> None:
        for node in self.nodes:
            node.start_agent(wait=False)
        for node in self.nodes:
            node.wait_until_ready(timeout)

    def add_pod(
        self,
        node: Node,
        name: str,
        namespace: str = "default",
        labels: Mapping[str, str] | None = None,
        capabilities: Json | None = None,
        controller: str | None = None,
    ) -> Pod:
        path = self.topology.namespace_for(f"{namespace}_{name}")
        if path.exists():
            raise LabError(f"pod {namespace}/{name} exists already")
        pod = Pod(name, path, node, namespace, labels or {}, capabilities, controller)
        with ExitStack() as on_failure:
            on_failure.callback(pod.destroy)
            pod.cni_add()
            on_failure.pop_all()
        self.pods.append(pod)
        self.apply(pod.manifest())
        return pod

    def remove_pod(self, pod: Pod) -> None:
        self.delete(pod.manifest())
        pod.cni_del()
        pod.destroy()
        self.pods.remove(pod)

    def _open_store(self, stack: ExitStack) -> ObjectStore:
        return ManifestFolder(self.manifests_dir)

    def _source_flag(self) -> str:
        return f"--manifests={self.manifests_dir}"

    def _kill_agents(self) -> None:
        for node in self.nodes:
            if node.agent:
                node.stop_agent(SIGKILL)
