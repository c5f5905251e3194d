"""Lists where each kind of object lives in Kubernetes' API. A new kind needs one row here."""

from dataclasses import dataclass, replace

from control.model.objects import (
    POLICY_KINDS,
    AdminNetworkPolicy,
    BaselineAdminNetworkPolicy,
    ClusterNetworkPolicy,
    EndpointSlice,
    MultiNetworkPolicy,
    Namespace,
    NetworkPolicy,
    Node,
    Object,
    Pod,
    Service,
)

_NO_OTHER_PROXY = "!service.kubernetes.io/service-proxy-name"
_NOT_HEADLESS = "!service.kubernetes.io/headless"
_SYSTEM_ONLY = "metadata.namespace=kube-system"


@dataclass(frozen=True)
class Resource:
    """One kind of object in the API, with selectors that make the server leave out what is not ours.

    The network is programmed without waiting for a kind that is not `essential`. A `custom` kind exists only
    while its CRD is installed, which may serve one of `older_versions` instead.
    """

    kind: type[Object]
    api_version: str
    plural: str
    namespaced: bool = True
    label_selector: str = ""
    field_selector: str = ""
    essential: bool = True
    custom: bool = False
    older_versions: tuple[str, ...] = ()

    @property
    def api_versions(self) -> tuple[str, ...]:
        return self.api_version, *self.older_versions

    @property
    def paths(self) -> list[str]:
        return [f"/{'apis' if '/' in each else 'api'}/{each}/{self.plural}" for each in self.api_versions]

    @property
    def selectors(self) -> dict[str, str]:
        return {"labelSelector": self.label_selector, "fieldSelector": self.field_selector}

    @property
    def is_for_policy(self) -> bool:
        return self.kind is Namespace or self.kind in POLICY_KINDS


def _cluster_policy(kind: type[Object], version: str, plural: str) -> Resource:
    api_version = f"policy.networking.k8s.io/{version}"
    return Resource(kind, api_version, plural, namespaced=False, essential=False, custom=True)


RESOURCES = (
    Resource(Node, "v1", "nodes", namespaced=False),
    Resource(Service, "v1", "services", label_selector=_NO_OTHER_PROXY),
    Resource(
        EndpointSlice,
        "discovery.k8s.io/v1",
        "endpointslices",
        label_selector=f"{_NO_OTHER_PROXY},{_NOT_HEADLESS}",
    ),
    Resource(Pod, "v1", "pods", essential=False),
    Resource(Namespace, "v1", "namespaces", namespaced=False, essential=False),
    Resource(NetworkPolicy, "networking.k8s.io/v1", "networkpolicies", essential=False),
    _cluster_policy(AdminNetworkPolicy, "v1alpha1", "adminnetworkpolicies"),
    _cluster_policy(BaselineAdminNetworkPolicy, "v1alpha1", "baselineadminnetworkpolicies"),
    _cluster_policy(ClusterNetworkPolicy, "v1alpha2", "clusternetworkpolicies"),
    Resource(
        MultiNetworkPolicy,
        "k8s.cni.cncf.io/v1beta2",
        "multi-networkpolicies",
        essential=False,
        custom=True,
        older_versions=("k8s.cni.cncf.io/v1beta1",),
    ),
)


def needed_resources(*, policies: bool, services: bool) -> list[Resource]:
    """List the resources to watch. Without `services`, only kube-system's slices are needed, for DNS."""
    needed = (each for each in RESOURCES if policies or not each.is_for_policy)
    return [
        each if services or each.kind is not EndpointSlice else replace(each, field_selector=_SYSTEM_ONLY)
        for each in needed
    ]
