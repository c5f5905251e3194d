"""What the agent asks of a backend."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from dataplane.addresses import Address
from dataplane.backend_dns import KernelCache, Tap
from dataplane.observation import Observer
from dataplane.policy_state import PolicyChanges
from dataplane.state import Frontend, FrontendKey, LocalNode, PeerPath, PodPort


class PodBackend(Protocol):
    def add_pod(self, port: PodPort) -> None:
        """Carry this pod's traffic from now on. Repeating it repairs what is missing."""

    def remove_pod(self, port: PodPort) -> None:
        """Forget the pod, whose veth may be gone already, and end its flows."""


class Backend(PodBackend, Protocol):
    """Programs the kernel. It adopts what an earlier agent left, and is called from one thread.

    What does not fit or fails is remembered, reported to the `Problems` that the backend was given,
    and tried again; all else keeps working.
    """

    name: str

    @property
    def dns_tap(self) -> Tap: ...

    @property
    def dns_cache(self) -> KernelCache | None: ...

    @property
    def observer(self) -> Observer: ...

    @property
    def awaits_policy(self) -> bool:
        """Whether `activate` before `update_policy` would let running pods escape another backend's rules."""

    def set_node(self, node: LocalNode) -> None: ...

    def update_peers(self, changes: Mapping[str, PeerPath | None]) -> None:
        """Apply changes by node name; None removes."""

    def update_frontends(
        self, changes: Mapping[FrontendKey, Frontend | None], cluster_ips: Mapping[Address, bool] = {}
    ) -> None:
        """Apply changes; None and False remove. What no frontend serves at a ClusterIP is refused."""

    def update_policy(self, changes: PolicyChanges) -> None:
        """The first call gives all of it. Until then, what an earlier agent left stays in force.

        Raises if the kernel does not hold the result, which `maintain` then goes on trying.
        """

    def activate(self) -> None:
        """The whole desired state has been given: drop what else was adopted, and take over."""

    def maintain(self) -> None:
        """Called every few seconds, also before `activate`, so it must be cheap."""

    def repair(self) -> None:
        """Put back what someone removed or changed. Only called after `activate`."""

    def watch_tables(self, alert: Callable[[], None]) -> None:
        """Have `alert` called, from any thread, when `repair_tables` may have work."""

    def repair_tables(self) -> None:
        """Like the next, a part of `repair` that cannot wait, since policy depends on it. Both are cheap."""

    def repair_hooks(self, ifindex: int) -> None: ...

    def read_frontends(self) -> dict[FrontendKey, Frontend]:
        """What the kernel holds now."""

    def read_pod_links(self) -> set[int]:
        """The ifindexes of the pods whose traffic the kernel is set up to carry."""

    def read_policy_links(self) -> set[str]:
        """The pods' links that have rules in the kernel."""

    def describe(self) -> dict[str, Any]:
        """This backend's own fields of `dpctl status`. Called from any thread."""
