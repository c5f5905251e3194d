"""What the agent asks of a backend. The two are ebpf/backend.py and nftables/backend.py."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple, Protocol

from dataplane.addresses import Address
from dataplane.backend_dns import KernelCache, Tap
from dataplane.domain_names import LearnedAddresses
from dataplane.observation import Observer
from dataplane.policy_state import PolicyChanges
from dataplane.state import Frontend, FrontendKey, LocalNode, PeerPath, PodLink
from dataplane.tracing import KernelTracer


class Suspect(Enum):
    """The part of the kernel's state that someone else may have changed."""

    EVERYTHING = auto()
    TABLES = auto()  # of nftables


class UnhookedLink(NamedTuple):
    """A link that has lost a tc filter."""

    ifindex: int


Damage = Suspect | UnhookedLink


class BackendReader(Protocol):
    """The part of a backend that changes nothing, for queries and metrics."""

    name: str

    @property
    def observer(self) -> Observer: ...

    @property
    def tracer(self) -> KernelTracer | None:
        """None if the kernel cannot be asked what it would do, so that a trace must be computed."""

    @property
    def hairpins_ipv6_from_node_address(self) -> bool:
        """Whether a pod that reaches itself over IPv6 sees the node's address, and not its gateway's."""

    def read_frontends(self) -> dict[FrontendKey, Frontend]:
        """The frontends that the kernel holds now."""

    def read_pod_links(self) -> set[int]:
        """The ifindexes of the pods whose traffic the kernel is set up to carry."""

    def read_policy_links(self) -> set[str]:
        """The pods' links that have rules in the kernel."""

    def wanted_entries(self) -> dict[str, dict[bytes, bytes]]:
        """What each BPF map should hold, apart from those of Services. The doctor compares them."""

    def describe(self) -> dict[str, Any]:
        """This backend's own fields of `dpctl status`. Any thread may ask."""


class Backend(BackendReader, Protocol):
    """Programs the kernel. It adopts what an earlier agent left, and is called from one thread.

    What does not fit or fails is remembered, reported to the `Problems` that the backend was given,
    and tried again; all else keeps working. A backend that notices damage calls the `on_damage` that it
    was given, from any thread, and leaves the repair to `repair`.
    """

    @property
    def dns_tap(self) -> Tap: ...

    @property
    def dns_cache(self) -> KernelCache | None: ...

    @property
    def learned_addresses(self) -> LearnedAddresses: ...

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
        """Apply changes of policy. The first call gives all of it, and replaces an earlier agent's.

        Raises if the kernel does not hold the result, which `maintain` then goes on trying.
        """

    def add_pod(self, pod: PodLink) -> None:
        """Carry this pod's traffic from now on. Repeating it repairs what is missing."""

    def remove_pod(self, pod: PodLink) -> None:
        """Forget the pod, whose veth may be gone already, and end its flows."""

    def activate(self) -> None:
        """Take over, and drop whatever else was adopted. The whole desired state has been given by now."""

    def maintain(self) -> None:
        """Expire and retry what is due. It is called every few seconds, also before `activate`."""

    def repair(self, damage: Damage) -> None:
        """Put back what someone removed or changed. It is only called after `activate`.

        Anything less than EVERYTHING must be quick, since it goes ahead of all other work.
        """
