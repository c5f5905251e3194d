"""The policy compiler, and a stand-in for the kernel that holds the sum of what it sends."""

import json
from ipaddress import ip_address

from control.lab import objects
from control.model.cluster import Cluster
from control.model.names import Name
from control.model.policy.compiler import PolicyCompiler
from dataplane.limits import Limits
from dataplane.policy_state import PolicyState, RuleAction, Subject, network_of
from dataplane.state import Protocol
from tests.harness.model.builders import drop, put

NODES = [
    objects.node(f"n{n}", [f"192.168.77.1{n}", f"fd00:77::1{n}"], [f"10.244.{n}.0/24", f"fd00:244:{n}::/64"])
    for n in (1, 2)
]
NODES[1]["metadata"]["labels"] = {"role": "storage"}


def addresses(node, number):
    return [f"10.244.{node}.{number}", f"fd00:244:{node}::{number:x}"]


def pod(name, node, number, namespace="shop", labels=None, *, created=None, uid=None, **options):
    """A pod with the label app=`name`, unless it is given others."""
    labels = {"app": name} if labels is None else labels
    manifest = objects.pod(name, f"n{node}", addresses(node, number), namespace, labels, **options)
    manifest["metadata"] |= {"creationTimestamp": created, "uid": uid}
    return manifest


def multus(requested=None, **attached):
    """The annotations that Multus writes. `attached` has a network and addresses by interface."""
    status = [{"name": "dataplane", "interface": "eth0", "ips": ["10.244.9.9"], "default": True}]
    status += [{"name": network, "interface": name, "ips": ips} for name, (network, *ips) in attached.items()]
    annotations = {"k8s.v1.cni.cncf.io/network-status": json.dumps(status, indent=4)}
    return annotations | ({"k8s.v1.cni.cncf.io/networks": requested} if requested else {})


def labelled(**labels):
    return {"matchLabels": labels}


class Compiled:
    """The policy compiler of node n1, and the sum of what it has sent.

    IPAM knows each of the first pods that are on n1, and their links have their names.
    """

    def __init__(self, *manifests, dns=frozenset(), **options):
        self.cluster = Cluster("n1", Limits())
        self.compiler = PolicyCompiler(self.cluster.names, **{"implies_namespaces": True, **options})
        self.primary, self.secondary, self.problems = PolicyState(), PolicyState(), {}
        self.dns = dns
        for each in manifests:
            if each["kind"] == "Pod" and each["spec"]["nodeName"] == "n1":
                self.attach(each)
        self.put(*NODES, *manifests)

    def attach(self, manifest, uid=""):
        name = Name(manifest["metadata"]["namespace"], manifest["metadata"]["name"])
        held = [ip_address(each["ip"]) for each in manifest["status"]["podIPs"]]
        self.cluster.names.set_local_pod(name.name, name, held, uid)

    def put(self, *manifests):
        self.hear(put(*manifests))
        return self.compile()

    def drop(self, *manifests):
        self.hear(drop(*manifests))
        return self.compile()

    def hear(self, changes):
        self.cluster.apply(changes)
        self.compiler.apply(changes)

    def compile(self):
        """Compile the changes, and check that the compiler keeps its contract with the backends."""
        outcome = self.compiler.compile(self.dns)
        for state, changes in ((self.primary, outcome.primary), (self.secondary, outcome.secondary)):
            for group, membership in changes.groups.items():
                members = state.groups[group] if membership is None else state.groups.get(group, set())
                assert membership is None or (membership.left <= members and not membership.joined & members)
            state.apply(changes)
            assert state.groups.keys() == {group for each in state.subjects.values() for group in each.groups}
        self.problems = {key: lines for key, lines in (self.problems | outcome.problems).items() if lines}
        return outcome

    def problem_lines(self):
        return [line for lines in self.problems.values() for line in lines]

    def deciding(self, link, direction, peer, port="80/TCP"):
        state = self.secondary if "/" in link else self.primary
        number, protocol = port.split("/")

        def holds(group):
            return group and any(ip_address(peer) in network_of(each) for each in state.groups[group])

        def applies(rule):
            return (
                rule.peers is None or any(holds(group) and not holds(but) for group, but in rule.peers)
            ) and (
                rule.ports is None
                or any(
                    each.name == protocol and first <= int(number) <= last for each, first, last in rule.ports
                )
            )

        for tier in getattr(state.subjects.get(link, Subject()), direction):
            if (rule := next(filter(applies, tier), None)) and rule.action is not RuleAction.PASS:
                return rule
        return None

    def allows(self, link, direction, peer, port="80/TCP"):
        rule = self.deciding(link, direction, peer, port)
        return rule is None or rule.action is RuleAction.ALLOW

    def judged(self, address, direction, peer, port="80/TCP"):
        number, protocol = port.split("/")
        return self.compiler.judge(
            direction,
            ip_address(address),
            ip_address(peer),
            Protocol.__members__.get(protocol, 1),
            int(number),
        )
