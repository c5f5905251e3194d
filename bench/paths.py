"""The ways through a cluster that are measured."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from bench.contenders import AGENT, CROWDED_AGENT, NODE_TO_NODE, Contender, backends, incumbents
from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import Host
from control.lab.pod import Pod
from tests.harness.lab.crowd import PORT
from tests.harness.lab.shapes import SHAPES

_CLUSTER_IPS = {4: "10.96.0.52", 6: "fd00:10:96::52"}


class Endpoints(NamedTuple):
    """The ends of a path: `client` dials `address` and reaches `server`, which sees `seen_as`'s address."""

    family: int
    client: Host
    address: str
    server: Host
    seen_as: Host
    listens_on: str = ""


EndpointsByFamily = dict[int, Endpoints]


class TrafficPath(NamedTuple):
    """A way through the cluster, and its contenders. All are compared with the best of the `baselines`."""

    name: str
    lay: Callable[[Lab], EndpointsByFamily]
    baselines: tuple[Contender, ...]
    challengers: tuple[Contender, ...]
    leaves_node: bool = True
    leaves_cluster: bool = False

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return self.baselines + self.challengers


def publish_service(lab: Lab, server: Pod, node_port: int | None = None) -> None:
    ports = objects.tcp_and_udp(PORT, **({"nodePort": node_port} if node_port else {}))
    kind = "NodePort" if node_port else "ClusterIP"
    lab.apply(objects.service("server", list(_CLUSTER_IPS.values()), ports, type=kind))
    for family in lab.families:
        endpoint = objects.endpoint(server.address(family), server.node.name)
        lab.apply(objects.endpoint_slice("server", family, [endpoint], [PORT]))


def service_to(server_node: int, lab: Lab) -> EndpointsByFamily:
    client = lab.add_pod(lab.nodes[0], "client")
    server = lab.add_pod(lab.nodes[server_node], "server")
    publish_service(lab, server)
    return {
        family: Endpoints(family, client, _CLUSTER_IPS[family], server, client) for family in lab.families
    }


def _to_the_internet(lab: Lab) -> EndpointsByFamily:
    client = lab.add_pod(lab.nodes[0], "client")
    # Without a Service, kube-proxy would be spared work that it has in any cluster.
    publish_service(lab, client)
    return {
        family: Endpoints(
            family, client, lab.internet[family], lab.outside, client.node, lab.internet[family]
        )
        for family in lab.families
    }


def _through_a_firewall(lab: Lab) -> EndpointsByFamily:
    for node in lab.nodes:
        SHAPES["firewall"](lab.topology, node)
    return _to_the_internet(lab)


def node_to_node(lab: Lab) -> EndpointsByFamily:
    client, server = lab.nodes
    return {
        family: Endpoints(family, client, server.address(family), server, client) for family in lab.families
    }


_across_nodes = partial(service_to, 1)

PATHS = (
    TrafficPath("across-nodes", _across_nodes, incumbents(), (*backends(), NODE_TO_NODE)),
    TrafficPath("same-node", partial(service_to, 0), incumbents(), backends(), leaves_node=False),
    TrafficPath("masquerade", _to_the_internet, incumbents(), backends(), leaves_cluster=True),
    TrafficPath("firewall", _through_a_firewall, incumbents(), backends(), leaves_cluster=True),
    TrafficPath("vxlan", _across_nodes, incumbents(tunnels=True), backends(tunnels=True)),
    TrafficPath("crowded", _across_nodes, (AGENT,), (CROWDED_AGENT,)),
)
