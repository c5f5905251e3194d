"""Random Services, and where to probe them. A seed gives the same scenario in every cluster."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from control.lab import objects
from tests.harness.services.worlds import ZONES
from tests.harness.world import PORT

OTHER_PORT = 9090
SERVICES = 20
PROBES_PER_SERVICE = 10

# Every host that can be a backend, with its node.
HOSTS = {
    "client": "n1",
    "neighbour": "n1",
    "remote": "n2",
    "third": "n3",
    "n1": "n1",
    "n2": "n2",
    "outside": None,
}
CLIENTS = ("client", "client", "remote", "n1", "outside", "outside")

_UNUSABLE = ({"ready": False}, {"ready": False, "serving": False, "terminating": True})
_CONDITIONS = (
    *[{"ready": True}] * 4,
    {},
    *_UNUSABLE,
    {"ready": False, "serving": True, "terminating": True},
    {"ready": False, "terminating": True},
    {"ready": True, "serving": False, "terminating": True},
)


class ServiceProbe(NamedTuple):
    """One connection to try to a Service.

    `frontend` is the kind of address. `usable` counts the endpoints that are ready or still serve.
    """

    service: str
    client: str
    frontend: str
    address: str
    port: int
    protocol: str
    usable: int


@dataclass
class ServiceScenario:
    """Services and their probes. `sticky` holds some of the Services once more, with affinity switched on."""

    manifests: list = field(default_factory=list)
    sticky: list = field(default_factory=list)
    probes: list = field(default_factory=list)

    def objects_of(self, service):
        return [item for item in self.manifests if item["metadata"]["name"].split(".")[0] == service]


def make_scenario(seed, world):
    rng, scenario = random.Random(seed), ServiceScenario()
    for index in range(SERVICES):
        # Consecutive seeds use different addresses, so that none meets the flows of the last.
        number = seed % 10 * SERVICES + index + 1
        families = rng.choice([(4, 6), (4, 6), (6, 4), (4,), (6,)])
        service = _service(rng, world, number, families)
        slices = [item for family in families for item in _slices(rng, world, service, family)]
        scenario.manifests += [service, *slices]
        if rng.random() < 0.3:
            scenario.sticky.append({**service, "spec": {**service["spec"], "sessionAffinity": "ClientIP"}})
        probes = [probe for family in families for probe in _probes(world, service, slices, number, family)]
        scenario.probes += dict.fromkeys(rng.choices(probes, k=PROBES_PER_SERVICE))
    return scenario


def _addresses(number, family):
    """A Service's addresses, by kind of frontend."""
    if family == 4:
        return {
            "cluster": f"10.96.200.{number}",
            "external": f"198.51.100.{number}",
            "balancer": f"192.0.2.{number}",
        }
    return {
        "cluster": f"fd00:10:96::c0{number:02x}",
        "external": f"2001:db8:e::1:{number}",
        "balancer": f"2001:db8:f::1:{number}",
    }


def _service(rng, world, number, families):
    kind = rng.choice(["ClusterIP", "NodePort", "LoadBalancer", "LoadBalancer"])
    spec = {"type": kind, "internalTrafficPolicy": rng.choice(["Cluster", "Cluster", "Local"])}
    ports = [
        {"name": name, "protocol": name.upper(), "port": rng.choice([80, 81])}
        for name in rng.choice([["tcp"], ["udp"], ["tcp", "udp"]])
    ]
    if rng.random() < 0.5:
        spec["externalIPs"] = [_addresses(number, family)["external"] for family in (4, 6)]
    if kind != "ClusterIP" or "externalIPs" in spec:
        spec["externalTrafficPolicy"] = rng.choice(["Cluster", "Local"])
    if kind == "NodePort" or (kind == "LoadBalancer" and rng.random() < 0.8):
        ports = [{**port, "nodePort": 31000 + number * 2 + port["port"] % 2} for port in ports]
    ingress = []
    if kind == "LoadBalancer":
        spec["allocateLoadBalancerNodePorts"] = False
        spec["loadBalancerSourceRanges"] = _source_ranges(rng, world)
        if spec["externalTrafficPolicy"] == "Local":
            spec["healthCheckNodePort"] = 31500 + number
        modes = [{}, {"ipMode": "VIP"}, {"ipMode": "VIP"}, {"ipMode": "Proxy"}]
        ingress = [{"ip": _addresses(number, family)["balancer"], **rng.choice(modes)} for family in (4, 6)]
    service = objects.service(
        f"random-{number}", [_addresses(number, f)["cluster"] for f in families], ports, **spec
    )
    if ingress:
        service["status"] = {"loadBalancer": {"ingress": ingress}}
    if rng.random() < 0.04:
        service["metadata"]["labels"] = {"service.kubernetes.io/service-proxy-name": "other"}
    return service


def _source_ranges(rng, world):
    ranges = [
        text
        for family, length in ((4, 32), (6, 128))
        for text in (
            f" {world.outside.address(family)}/{length} ",
            f"{world.n1.address(family)}/{length}",
            world.n1.pod_cidr(family),
            world.n2.pod_cidr(family),
        )
    ]
    return rng.sample(ranges, rng.choice([0, 0, 2, 4]))


def _slices(rng, world, service, family):
    """Endpoints in two slices. One that both list is the same in both, or kube-proxy would pick by chance."""
    name = service["metadata"]["name"]
    hinting = rng.choice([(), (), ("forZones",), ("forNodes",), ("forZones", "forNodes")])
    hosts = rng.sample(list(HOSTS), rng.choice([0, 1, 2, 2, 3, 3, 3]))
    endpoints = [_endpoint(rng, getattr(world, host).address(family), HOSTS[host], hinting) for host in hosts]
    cut = rng.randint(0, len(endpoints))
    parts = (endpoints[:cut], endpoints[max(0, cut - rng.randint(0, 1)) :])
    return [
        objects.endpoint_slice(name, family, part, _targets(rng, service), name=f"{name}.{family}.{serial}")
        for serial, part in enumerate(parts)
        if part or rng.random() < 0.3
    ]


def _targets(rng, service):
    return [
        {"name": port["name"], "protocol": port["protocol"], "port": rng.choice([PORT, PORT, OTHER_PORT])}
        for port in service["spec"]["ports"]
        if rng.random() < 0.95
    ]


def _endpoint(rng, address, node, hinting):
    choices = {"forZones": sorted(set(ZONES.values())), "forNodes": list(ZONES)}
    hints = {kind: [{"name": rng.choice(choices[kind])}] for kind in hinting if rng.random() < 0.9}
    entry = {"addresses": [address], "conditions": rng.choice(_CONDITIONS), "nodeName": node, "hints": hints}
    return {key: value for key, value in entry.items() if value}


def _probes(world, service, slices, number, family):
    spec, addresses = service["spec"], _addresses(number, family)
    frontends = [
        "cluster",
        *["external"] * ("externalIPs" in spec),
        *["balancer"] * 2 * ("status" in service),
    ]
    for port in spec["ports"]:
        candidates = {
            (entry["addresses"][0], target["port"]): entry.get("conditions", {})
            for item in slices
            for target in item["ports"]
            for entry in item["endpoints"]
            if item["addressType"] == f"IPv{family}" and target["name"] == port["name"]
        }
        usable = sum(conditions not in _UNUSABLE for conditions in candidates.values())
        targets = [
            (client, frontend, addresses[frontend], port["port"])
            for client in CLIENTS
            for frontend in frontends
        ]
        if node_port := port.get("nodePort"):
            targets += [
                (client, node.name, node.address(family), node_port)
                for client in CLIENTS
                for node in world.nodes[:2]
            ]
            targets += [("n1", "localhost", "127.0.0.1", node_port)] * (family == 4)
        yield from (
            ServiceProbe(service["metadata"]["name"], *target, port["name"], usable) for target in targets
        )
