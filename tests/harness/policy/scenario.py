"""Random labels and policies for a world's pods."""

import random

from control.lab import objects
from tests.harness.policy.world import NAMESPACES, PORTS, audited

_BLOCKS = {
    "0.0.0.0/0": ["10.244.0.0/16", "203.0.113.10/32", "10.244.2.2/31"],
    "::/0": ["fd00:10:244::/48", "2001:db8::10/128", "fd00:10:244:1::2/127"],
    "10.244.1.77/24": ["10.244.1.3/32"],
    "fd00:10:244:2::77/64": ["fd00:10:244:2::3/128"],
    "192.168.77.0/24": ["192.168.77.12/32"],
    "fd00::/8": ["fd00:10:244:1::/64"],
}
_NETWORKS = ["0.0.0.0/0", "::/0", *(cidr for holes in _BLOCKS.values() for cidr in holes)]
_RANGES = ((1, 8080), (8081, 9089), (8080, 9090), (9090, 65535))
NAMES = ("a.test", "x.a.test", "y.x.a.test", "b.test", "x.b.test")
_PATTERNS = ("A.test", "*.a.test", "*.x.a.test.", "x.a.test", "*.b.test", "b.test")
_DIRECTIONS = {"ingress": "from", "egress": "to"}


class PolicyScenario(random.Random):
    """A seeded generator of labels, named ports and policies."""

    def subjects(self, world):
        """Namespaces, Nodes and Pods."""
        namespaces = [objects.namespace(name) for name in NAMESPACES]
        pods = [pod.manifest() for pod in world.pods]
        for pod in pods:
            pod["spec"]["containers"][0]["ports"] = [
                {"name": name, "containerPort": self.choice(PORTS), "protocol": self._protocol()}
                for name in self.sample(["web", "admin"], self.randint(0, 2))
            ]
        everything = [*namespaces, *(node.manifest() for node in world.nodes), *pods]
        for each in everything:
            each["metadata"]["labels"] = {key: self.choice("xy") for key in "ab" if self.random() < 0.8}
        return everything

    def policies(self):
        priorities = self.sample(range(1000), 4)
        if self.random() < 0.5:
            cluster = [
                objects.cluster_policy(f"p{n}", tier, n, **self._cluster_spec("ClusterNetworkPolicy"))
                for n, tier in zip(priorities, ("Admin", "Admin", "Baseline", "Baseline"), strict=True)
            ]
        else:
            cluster = [
                objects.admin_policy(f"p{n}", n, **self._cluster_spec("AdminNetworkPolicy"))
                for n in priorities[:2]
            ]
            cluster.append(objects.baseline_policy(**self._cluster_spec("BaselineAdminNetworkPolicy")))
        made = [*cluster, *(self._network_policy(f"p{n}") for n in range(self.randint(1, 3)))]
        return [audited(each) if self.random() < 0.25 else each for each in made]

    def _some(self, make, least=1, most=2):
        return [make() for _ in range(self.randint(least, most))]

    def _protocol(self):
        return self.choice(["TCP", "UDP"])

    def _selector(self):
        key, value = self.choice("ab"), self.choice("xy")
        listed = {"key": key, "operator": self.choice(["In", "NotIn"]), "values": [value]}
        present = {"key": key, "operator": self.choice(["Exists", "Exists", "DoesNotExist"])}
        return self.choice(
            [
                *({}, {}, {"matchLabels": {key: value}}),
                *({"matchExpressions": [listed]}, {"matchExpressions": [present]}),
                {"matchLabels": {self.choice("ab"): self.choice("xy")}, "matchExpressions": [listed]},
            ]
        )

    def _network_policy(self, name):
        def peer():
            cidr = self.choice(list(_BLOCKS))
            pods, namespaces = {"podSelector": self._selector()}, {"namespaceSelector": self._selector()}
            block = {"ipBlock": {"cidr": cidr, "except": self.sample(_BLOCKS[cidr], self.randint(0, 1))}}
            return self.choice([pods, namespaces, pods | namespaces, block, block])

        def port():
            first, last = self.choice(_RANGES)
            forms = [{}, {"port": self.choice(PORTS)}, {"port": "web"}, {"port": first, "endPort": last}]
            return {"protocol": self._protocol(), **self.choice(forms)}

        spec = {"podSelector": self._selector()}
        spec["policyTypes"] = self.sample(["Ingress", "Egress"], self.randint(1, 2))
        for direction, word in _DIRECTIONS.items():
            count = self.randint(0, 3)
            spec[direction] = [
                {word: self._some(peer, 0), "ports": self._some(port, 0)} for _ in range(count)
            ]
        return objects.network_policy(name, namespace=self.choice(NAMESPACES), **spec)

    def _pods(self):
        both = {"namespaceSelector": self._selector(), "podSelector": self._selector()}
        return self.choice([{"namespaces": self._selector()}, {"pods": both}])

    def _cluster_spec(self, kind):
        spec = {}
        for direction in _DIRECTIONS:
            spec[direction] = [self._cluster_rule(kind, direction) for _ in range(self.randint(0, 3))]
        for _ in range(0 if kind.startswith("Baseline") else self.randint(0, 2)):
            rule = self._cluster_rule(kind, "egress", by_name=True)
            spec["egress"].insert(self.randint(0, len(spec["egress"])), rule)
        return spec | {"subject": self._pods()}

    def _cluster_rule(self, kind, direction, by_name=False):
        is_new = kind == "ClusterNetworkPolicy"
        actions = ["Accept" if is_new else "Allow", "Deny", "Pass"][: 2 if kind.startswith("Baseline") else 3]
        of_pods = not by_name and (direction == "ingress" or self.random() < 0.5)
        actions = actions[:1] if by_name else actions

        def peer():
            if by_name and self.random() < 0.8:
                return {"domainNames": self.sample(_PATTERNS, self.randint(1, 2))}
            others = [{"nodes": self._selector()}, {"networks": self.sample(_NETWORKS, 2)}]
            return self._pods() if of_pods else self.choice(others)

        def port():
            protocol, number, (start, end) = self._protocol(), self.choice(PORTS), self.choice(_RANGES)
            if of_pods and self.random() < 0.3:
                return {"destinationNamedPort" if is_new else "namedPort": "admin"}
            if is_new:
                ports = self.choice([{"number": number}, {"range": {"start": start, "end": end}}])
                return {protocol.lower(): {"destinationPort": ports}}
            span = {"portRange": {"protocol": protocol, "start": start, "end": end}}
            return self.choice([{"portNumber": {"protocol": protocol, "port": number}}, span])

        rule = {"action": self.choice(actions), _DIRECTIONS[direction]: self._some(peer)}
        return rule | ({"protocols" if is_new else "ports": self._some(port)} if self.random() < 0.7 else {})
