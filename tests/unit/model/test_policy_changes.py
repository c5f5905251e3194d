"""However the objects came to be, the compiler ends where one that starts with them does."""

import random
from ipaddress import ip_address

import pytest

from control.lab import objects
from dataplane.state import Endpoint
from tests.harness.model.builders import drop, put
from tests.harness.model.policies import Compiled, addresses, multus, pod

NAMESPACES, NETWORKS, VALUES = ["a", "b", "c"], ["a/red", "a/blue"], ["x", "y"]
LOCAL = {f"local-{number}": (NAMESPACES[number % 3], 20 + number) for number in range(5)}


class Generator(random.Random):
    def some(self, make, most=2, least=0):
        return [make() for _ in range(self.randint(least, most))]

    def labels(self):
        return {key: self.choice(VALUES) for key in ("k", "l") if self.random() < 0.6}

    def selector(self, *keys):
        key, operator = self.choice(["k", "l", *keys]), self.choice(["In", "NotIn", "Exists", "DoesNotExist"])
        values = (
            self.sample(NAMESPACES if key in keys else VALUES, self.randint(1, 2)) if "In" in operator else []
        )
        written = {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}
        return self.choice([{}, {"matchLabels": self.labels()}, written, written])

    def selectors(self):
        return {
            "namespaceSelector": self.selector("kubernetes.io/metadata.name"),
            "podSelector": self.selector(),
        }

    def pod(self):
        name = self.choice([*LOCAL, *(f"remote-{number}" for number in range(8))])
        namespace, number = LOCAL.get(name, (NAMESPACES[int(name[-1]) % 3], self.randint(20, 25)))
        attached = {"net1": (self.choice(NETWORKS), f"192.0.2.{self.randint(1, 3)}")}
        manifest = pod(
            name,
            1 if name in LOCAL else self.choice([1, 2, 2, 2]),
            number,
            namespace,
            self.labels(),
            created=f"{self.random():.9f}",
            ports=self.some(
                lambda: {"name": "http", "containerPort": self.choice([53, 80]), "protocol": "UDP"}, 1
            ),
            annotations=self.choice([None, multus("a/red"), multus(**attached), multus(**attached)]),
        )
        manifest["spec"]["hostNetwork"] = name not in LOCAL and self.random() < 0.1
        manifest["status"]["phase"] = self.choice(["Running"] * 9 + ["Failed"])
        return manifest

    def namespace(self):
        return objects.namespace(self.choice(NAMESPACES), self.labels())

    def node(self):
        number = self.randint(2, 3)
        node = objects.node(
            f"n{number}", [f"192.168.77.{self.randint(1, 2)}"], [f"10.244.{self.randint(2, 3)}.0/24"]
        )
        node["metadata"]["labels"] = self.labels()
        return node

    def service(self):
        return objects.service(self.choice(VALUES), [f"10.96.0.{self.randint(1, 2)}"], [80])

    def namespaced_policy(self):
        def rule(field):
            peers = [
                self.selectors(),
                {"podSelector": self.selector()},
                {"ipBlock": {"cidr": "10.244.2.20/30"}},
            ]
            ports = self.some(lambda: {"port": self.choice([53, "http"]), "protocol": "UDP"}, 1)
            return {field: self.sample(peers, self.randint(0, 2)), "ports": ports}

        spec = {"ingress": self.some(lambda: rule("from")), "egress": self.some(lambda: rule("to"))}
        spec |= {"namespace": self.choice(NAMESPACES), "podSelector": self.selector()}
        if self.random() < 0.4:
            return objects.multi_network_policy(
                "p", ",".join(self.sample(NETWORKS, self.randint(1, 2))), **spec
            )
        return objects.network_policy(self.choice(VALUES), **spec)

    def cluster_policy(self):
        def rule(field):
            return {
                "action": self.choice(["Accept", "Deny", "Pass"]),
                field: [self.choice([{"pods": self.selectors()}] * 2 + [{"nodes": self.selector()}])],
                "protocols": self.some(lambda: {"destinationNamedPort": "http"}, 1),
            }

        spec = {"ingress": self.some(lambda: rule("from")), "egress": self.some(lambda: rule("to"))}
        tier = self.choice(["Admin", "Baseline"])
        return objects.cluster_policy(
            self.choice(VALUES), tier, self.randint(0, 1), subject={"pods": self.selectors()}, **spec
        )

    def anything(self):
        makers = [self.pod] * 5 + [self.namespace, self.namespaced_policy] * 2
        return self.choice([*makers, self.node, self.service, self.cluster_policy])()

    def name_servers(self):
        return {Endpoint(ip_address(addresses(self.randint(1, 2), self.randint(20, 23))[0]), 53)}


def attach(compiled, name):
    namespace, number = LOCAL[name]
    compiled.attach(pod(name, 1, number, namespace))


@pytest.mark.parametrize("seed", range(12))
def test_step_by_step_equals_from_scratch(seed):
    generate = Generator(seed)
    options = {"services": seed % 3 > 0, "implies_namespaces": seed % 2 > 0}
    running, present, attached, largest = Compiled(dns=generate.name_servers(), **options), {}, set(), 0
    for _ in range(120):
        for _ in range(generate.randint(1, 3)):
            manifest, chance = generate.anything(), generate.random()
            name = manifest["metadata"]["name"]
            if name in LOCAL and 0.1 < chance < 0.5:
                attached ^= {name}
                running.cluster.names.set_local_pod(name, None)
                if name in attached:
                    attach(running, name)
            elif chance > 0.97:
                running.dns = generate.name_servers()
            else:  # a running pod remembers its object, so that one stays
                changes = drop(manifest) if chance < 0.2 and name not in attached else put(manifest)
                running.hear(changes)
                present |= changes
        running.compile()
        fresh = Compiled(dns=running.dns, **options)
        fresh.hear(present)
        for name in attached:
            attach(fresh, name)
        fresh.compile()
        assert (running.primary, running.secondary) == (fresh.primary, fresh.secondary)
        assert running.compiler.primary.state == running.primary
        largest = max(largest, sum(map(len, running.primary.groups.values())))
    assert largest > 10
