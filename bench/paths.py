"""The ways through a cluster that are measured."""

from collections.abc import Callable
from typing import NamedTuple

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import Host
from control.lab.pod import Pod

PORT = 5201

_CLUSTER_IPS = {4: "10.96.0.52", 6: "fd00:10:96::52"}


class Route(NamedTuple):
    """`client` dials `address` and reaches `server`, which sees the address of `seen_as`."""

    family: int
    client: Host
    address: str
    server: Host
    seen_as: Host


Routes = dict[int, Route]


class TrafficPath(NamedTuple):
    """How to lay a path with pods, and its nearest equal without them."""

    name: str
    with_pods: Callable[[Lab], Routes]
    without_pods: Callable[[Lab], Routes]


def publish_service(lab: Lab, server: Pod, node_port: int | None = None) -> None:
    ports = objects.tcp_and_udp(PORT, **({"nodePort": node_port} if node_port else {}))
    kind = "NodePort" if node_port else "ClusterIP"
    lab.apply(objects.service("server", list(_CLUSTER_IPS.values()), ports, type=kind))
    for family in lab.families:
        endpoint = objects.endpoint(server.address(family), server.node.name)
        lab.apply(objects.endpoint_slice("server", family, [endpoint], [PORT]))


def _service_across_nodes(lab: Lab) -> Routes:
    client = lab.add_pod(lab.nodes[0], "client")
    server = lab.add_pod(lab.nodes[1], "server")
    publish_service(lab, server)
    return {family: Route(family, client, _CLUSTER_IPS[family], server, client) for family in lab.families}


def _node_to_node(lab: Lab) -> Routes:
    client, server = lab.nodes
    return {family: Route(family, client, server.address(family), server, client) for family in lab.families}


PATHS = (TrafficPath("service-across-nodes", _service_across_nodes, _node_to_node),)
