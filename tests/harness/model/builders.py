"""Short ways to give the model objects, and to read what it makes of them."""

from ipaddress import ip_address

import msgspec

from control.lab import objects
from control.model.cluster import Cluster
from control.model.objects import KINDS, key_of
from dataplane.limits import Limits

NODE_ADDRESSES = ("192.168.77.11", "fd00:77::11")
SECOND_ADDRESS = "172.16.0.11"
CLUSTER_IP = "10.96.0.80"
HTTP = {"name": "http", "port": 80}
TARGET = {"name": "http", "port": 8080}

_KINDS = {kind.__name__: kind for kind in KINDS}


def decoded(manifest):
    return msgspec.convert(manifest, _KINDS[manifest["kind"]])


def put(*manifests):
    return {key_of(item): item for item in map(decoded, manifests)}


def drop(*manifests):
    return dict.fromkeys(put(*manifests))


def own_node(zone="a", addresses=NODE_ADDRESSES):
    node = objects.node("n1", addresses, ["10.244.1.0/24"])
    node["metadata"]["labels"] = {"topology.kubernetes.io/zone": zone} if zone else None
    return node


def service(name="web", ips=(CLUSTER_IP,), ports=(HTTP,), ingress=None, **spec):
    return {**objects.service(name, ips, ports, **spec), "status": {"loadBalancer": {"ingress": ingress}}}


def endpoint(number, node=None, zones=None, nodes=None, **conditions):
    """An endpoint at 10.244.0.`number`. Conditions that are not given are missing."""
    hints = {
        "forZones": zones and [{"name": name} for name in zones],
        "forNodes": nodes and [{"name": name} for name in nodes],
    }
    return {"addresses": [f"10.244.0.{number}"], "nodeName": node, "hints": hints, "conditions": conditions}


def endpoint_slice(*endpoints, of="web", ports=(TARGET,), family=4, **names):
    return objects.endpoint_slice(of, family, endpoints, ports, **names)


def numbers(backends):
    return {backend.address.packed[-1] for backend in backends}


class Programmed:
    """A model, and the sum of its deltas: what a backend would hold. Frontends are keyed by their text."""

    def __init__(self, *manifests, ranges=None, **options):
        self.cluster = Cluster("n1", Limits(), **options)
        self.frontends, self.peers, self.health_checks, self.problems = {}, {}, {}, {}
        self.cluster_ips = set()
        self.apply(put(own_node(), *manifests))
        self.set_addresses([*NODE_ADDRESSES, SECOND_ADDRESS], ranges)

    def apply(self, changes):
        return self.add(self.cluster.apply(changes))

    def set_addresses(self, addresses, ranges=None):
        return self.add(self.cluster.set_addresses(map(ip_address, addresses), ranges))

    def add(self, delta):
        for name in ("frontends", "peers", "health_checks", "problems"):
            held = getattr(self, name)
            for key, value in getattr(delta, name).items():
                if value is None:
                    held.pop(str(key), None)
                else:
                    held[str(key)] = value
        self.cluster_ips = {
            each for each in self.cluster_ips | {*delta.cluster_ips} if delta.cluster_ips.get(each, True)
        }
        assert self.cluster_ips == set(self.cluster.cluster_ips())
        return delta

    def state(self):
        return self.frontends, self.cluster_ips, self.peers, self.health_checks, self.problems
