"""A large cluster's pods and policies: 100 namespaces of 10 apps, each with 10 pods and a policy."""

from collections.abc import Iterator
from itertools import product

from control.lab import objects
from control.lab.objects import Manifest

NAMESPACES, APPS, REPLICAS = 100, 10, 10


def namespace(number: int) -> Manifest:
    return objects.namespace(f"team-{number}", {"group": str(number % 10)})


def labels(app: int) -> dict[str, str]:
    return {"app": f"app-{app % APPS}", "pod-template-hash": "5d8f7c9b64"}


def policy(team: int, app: int, port: int) -> Manifest:
    """An app serves the two before it, calls the two after it, and is scraped from anywhere."""

    def apps(*offsets: int) -> list[Manifest]:
        return [{"podSelector": {"matchLabels": {"app": labels(app + n)["app"]}}} for n in offsets]

    ports = [{"protocol": protocol, "port": port} for protocol in ("TCP", "UDP")]
    group = {"namespaceSelector": {"matchLabels": {"group": str(team % 10)}}}
    internet = {"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}
    return objects.network_policy(
        f"app-{app}",
        {"app": f"app-{app}"},
        namespace=f"team-{team}",
        ingress=[
            {"from": [{"namespaceSelector": {}}], "ports": [{"port": 9090}]},
            {"from": [group], "ports": [{"port": 32768, "endPort": 60999}]},
            {"from": apps(-1, -2), "ports": ports},
        ],
        egress=[
            {"to": [{"namespaceSelector": {}}], "ports": [{"protocol": "UDP", "port": 53}]},
            {"to": [internet], "ports": [{"port": 443}]},
            {"to": apps(1, 2), "ports": ports},
        ],
    )


def population(port: int, replicas: int = REPLICAS) -> Iterator[Manifest]:
    """The pods are on nodes that the lab does not run."""
    yield from map(namespace, range(NAMESPACES))
    for team, app in product(range(NAMESPACES), range(APPS)):
        yield policy(team, app, port)
        for replica in range(replicas):
            node, host = 100 + (team + replica * APPS) % NAMESPACES, 2 + app * replicas + replica
            addresses = [f"10.244.{node}.{host}", f"fd00:10:244:{node}::{host}"]
            yield objects.pod(f"app-{app}-{replica}", f"far-{node}", addresses, f"team-{team}", labels(app))
