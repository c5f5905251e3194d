"""What the agent asks of a backend."""

from collections.abc import Mapping
from typing import Protocol

from dataplane.state import Frontend, FrontendKey, LocalNode, Peer, PodPort


class PodBackend(Protocol):
    def add_pod(self, port: PodPort) -> None:
        """Carry this pod's traffic from now on. Repeating it repairs what is missing."""

    def remove_pod(self, port: PodPort) -> None:
        """Forget the pod, whose veth may be gone already, and end its flows."""


class Backend(PodBackend, Protocol):
    """Programs the kernel. It adopts what an earlier agent left, and is called from one thread."""

    name: str

    def set_node(self, node: LocalNode) -> None: ...

    def update_peers(self, changes: Mapping[str, Peer | None]) -> None:
        """Apply changes by node name; None removes."""

    def update_frontends(self, changes: Mapping[FrontendKey, Frontend | None]) -> None:
        """Apply changes; None removes."""

    def activate(self) -> None:
        """The whole desired state has been given: drop what else was adopted, and take over."""

    def maintain(self) -> None:
        """Expire flows, and put back what someone removed. Called every few seconds."""

    def read_frontends(self) -> dict[FrontendKey, Frontend]:
        """What the kernel holds now."""
