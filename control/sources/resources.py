"""Where each kind of object lives in Kubernetes' API. A new kind needs one row here."""

from dataclasses import dataclass

from control.model.objects import EndpointSlice, Node, Object, Pod, Service

_NO_OTHER_PROXY = "!service.kubernetes.io/service-proxy-name"
_NOT_HEADLESS = "!service.kubernetes.io/headless"


@dataclass(frozen=True)
class Resource:
    """`label_selector` has the server leave out objects that are not ours.

    The network is programmed without waiting for a kind that is not `essential`.
    """

    kind: type[Object]
    api_version: str
    plural: str
    namespaced: bool = True
    label_selector: str = ""
    essential: bool = True

    @property
    def path(self) -> str:
        return f"/{'apis' if '/' in self.api_version else 'api'}/{self.api_version}/{self.plural}"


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
)
