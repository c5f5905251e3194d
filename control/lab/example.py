"""The small application that the demo and `dpctl lab up` both deploy."""

from typing import NamedTuple

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.pod import Pod

CLUSTER_IPS = {4: "10.96.0.80", 6: "fd00:10:96::80"}
SERVICE_PORT = 80
SERVER_PORT = 8080
NODE_PORT = 30080
SERVER_LABELS = {"app": "web"}


class Example(NamedTuple):
    """The pods of the example application."""

    client: Pod
    servers: list[Pod]


def deploy(lab: Lab) -> Example:
    """Add a client on the first node, and the Service `web` with a pod on each other node."""
    first, *others = lab.nodes
    client = lab.add_pod(first, "client")
    servers = [
        lab.add_pod(node, f"web-{number}", labels=SERVER_LABELS) for number, node in enumerate(others, 1)
    ]
    ports = objects.tcp_and_udp(SERVICE_PORT, targetPort=SERVER_PORT, nodePort=NODE_PORT)
    lab.apply(
        objects.service("web", list(CLUSTER_IPS.values()), ports, type="NodePort", selector=SERVER_LABELS)
    )
    return Example(client, servers)
