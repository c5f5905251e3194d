"""Writes the policies that allow what was observed in a namespace. It does no I/O.

They come in an order in which they can be enforced one by one without cutting anything off: the domain
names, then each workload's policy, which allows DNS too if it restricts egress, and last the default.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from ipaddress import collapse_addresses, ip_network
from itertools import count, groupby
from typing import Any

from control.dpctl.output import Record
from control.dpctl.policy.observed import ANY_NODE, Observed, Port, PortsByPeer
from control.dpctl.policy.selectors import Selectors
from control.graph_edges import OTHER_OUTSIDE, End
from control.model.objects import MODE_ANNOTATION
from control.policy_facts import PolicyFacts
from dataplane.domain_names import LONGEST_PATTERN

OBSERVED_ANNOTATION = "dataplane-agent/observed"

_NAMESPACE_LABEL = "kubernetes.io/metadata.name"
_MOST_ITEMS = 25  # in any list of a ClusterNetworkPolicy
_LAST_PRIORITY = 1000  # so that every administrator's rule comes first
_MOST_OUTSIDE_CLIENTS = 16
_LONGEST_NAME = 200
_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9_]{0,61}[a-z0-9])?")


def can_be_in_policy(name: str) -> bool:
    labels = name.split(".")
    return len(name) <= LONGEST_PATTERN and len(labels) > 1 and all(map(_DNS_LABEL.fullmatch, labels))


class Documents:
    """Makes the manifests. `given` has the addresses of the names that no rule can have as names."""

    def __init__(
        self,
        namespace: str,
        period: str,
        facts: PolicyFacts,
        selectors: Selectors,
        given: Mapping[str, Collection[str]],
    ) -> None:
        self._namespace, self._period, self._facts = namespace, period, facts
        self._selectors, self._given = selectors, given
        self._titles = set(facts.enforced)
        self.remarks: list[str] = []
        self._dns: PortsByPeer = defaultdict(set)
        for server, port in facts.dns_servers:
            self._dns[server] |= {("TCP", port), ("UDP", port)}

    def of(self, observed: Observed) -> list[Record]:
        for_names: list[Record] = []
        for_workloads: list[Record] = []
        # A policy isolates all that it selects, so the others among those must have their own by then.
        workloads = sorted({*observed.ingress, *observed.egress})
        for workload in sorted(
            workloads, key=lambda each: max(self._selectors.breadth(self._namespace, each), 1)
        ):
            if (selector := self._selectors.of(self._namespace, workload)) is None:
                continue
            name, egress = workload.partition("/")[2], observed.egress.get(workload, {})
            by_name = {
                peer: ports for peer, ports in egress.items() if peer.dns and peer.dns not in self._given
            }
            for_names += self._cluster_policies(name, selector, by_name)
            rest = {
                peer: ports - self._dns.get(peer, set())
                for peer, ports in egress.items()
                if peer not in by_name
            }
            rules = {
                "ingress": self._rules(
                    "from", self._with_few_outsiders(workload, observed.ingress.get(workload, {}))
                ),
                "egress": (listed := self._rules("to", rest)) and [*listed, *self._rules("to", self._dns)],
            }
            if rules := {direction: each for direction, each in rules.items() if each}:
                spec = {"podSelector": selector, "policyTypes": list(map(str.title, rules)), **rules}
                for_workloads.append(self._manifest("NetworkPolicy", f"allow-{name}", spec))
        default = {
            "podSelector": {},
            "policyTypes": ["Ingress", "Egress"],
            "egress": self._rules("to", self._dns),
        }
        return [*for_names, *for_workloads, self._manifest("NetworkPolicy", "default-deny", default)]

    def _manifest(self, kind: str, name: str, spec: Record) -> Record:
        """Its name is no enforced policy's, since applying it would put that one under audit."""
        is_namespaced = kind == "NetworkPolicy"
        prefix, name = (
            f"{kind} {self._namespace}/" if is_namespaced else f"{kind} ",
            name[:_LONGEST_NAME].rstrip("-."),
        )
        candidates = (f"{name}-{number}" if number > 1 else name for number in count(1))
        name = next(each for each in candidates if prefix + each not in self._titles)
        self._titles.add(prefix + name)
        annotations = {MODE_ANNOTATION: "audit", OBSERVED_ANNOTATION: self._period}
        return {
            "apiVersion": "networking.k8s.io/v1" if is_namespaced else "policy.networking.k8s.io/v1alpha2",
            "kind": kind,
            "metadata": {
                "name": name,
                **({"namespace": self._namespace} if is_namespaced else {}),
                "annotations": annotations,
            },
            "spec": spec,
        }

    def _with_few_outsiders(self, workload: str, clients: PortsByPeer) -> PortsByPeer:
        """A port with many outside clients is taken to be public."""
        by_port = defaultdict(set)
        for peer, port in ((peer, port) for peer, ports in clients.items() for port in ports):
            by_port[port].add(peer)
        found = defaultdict(set)
        for port, peers in sorted(by_port.items()):
            outsiders = {peer for peer in peers if peer.ip}
            if is_public := OTHER_OUTSIDE in peers or len(outsiders) > _MOST_OUTSIDE_CLIENTS:
                self.remarks.append(
                    f"{workload} had many outside clients on {port[1]}/{port[0]}, so all are allowed."
                )
            for peer in peers - outsiders | {OTHER_OUTSIDE} if is_public else peers:
                found[peer].add(port)
        return found

    def _rules(self, word: str, ports_by_peer: PortsByPeer) -> list[Record]:
        rules = ((self._peers(peers), ports) for ports, peers in _by_ports(ports_by_peer))
        return [
            {word: peers, "ports": list(map(_namespaced_port, _ranges(ports)))}
            for peers, ports in rules
            if peers
        ]

    def _peers(self, ends: Collection[End]) -> list[Record]:
        peers, addresses = [], [end.ip for end in ends if end.ip]
        for namespace, workload in sorted((str(end.namespace), end.workload) for end in ends if end.workload):
            if (selector := self._selectors.of(namespace, workload)) is not None:
                elsewhere = {} if namespace == self._namespace else {"namespaceSelector": _named(namespace)}
                peers.append({**elsewhere, "podSelector": selector})
        addresses += (address for end in ends if end.dns for address in self._given[end.dns])
        addresses += self._facts.node_addresses if ANY_NODE in ends else ()
        peers += ({"ipBlock": {"cidr": cidr}} for cidr in _collapsed(addresses))
        for everything, is_ipv6 in (("0.0.0.0/0", False), ("::/0", True)) if OTHER_OUTSIDE in ends else ():
            if pods := [cidr for cidr in _collapsed(self._facts.pod_cidrs) if (":" in cidr) == is_ipv6]:
                peers.append({"ipBlock": {"cidr": everything, "except": pods}})
        return [peer for number, peer in enumerate(peers) if peer not in peers[:number]]

    def _cluster_policies(
        self, workload_name: str, selector: Record, by_name: PortsByPeer
    ) -> Iterator[Record]:
        rules = [
            {"action": "Accept", "to": [{"domainNames": names}], "protocols": protocols}
            for ports, peers in _by_ports(by_name)
            for names in _in_parts(sorted(str(peer.dns) for peer in peers))
            for protocols in _in_parts(list(map(_cluster_protocol, _ranges(ports))))
        ]
        subject = {"pods": {"namespaceSelector": _named(self._namespace), "podSelector": selector}}
        for part in _in_parts(rules):
            spec = {"tier": "Admin", "priority": _LAST_PRIORITY, "subject": subject, "egress": part}
            yield self._manifest("ClusterNetworkPolicy", f"{self._namespace}-{workload_name}-domains", spec)


def _by_ports(ports_by_peer: PortsByPeer) -> list[tuple[tuple[Port, ...], list[End]]]:
    """The peers that have the same ports, which share a rule."""
    found = defaultdict(list)
    for peer, ports in ports_by_peer.items():
        if ports:
            found[tuple(sorted(ports))].append(peer)
    return sorted(found.items())


def _ranges(ports: Iterable[Port]) -> Iterator[tuple[str, int, int]]:
    for (protocol, _), run in groupby(enumerate(ports), key=lambda each: (each[1][0], each[1][1] - each[0])):
        numbers = [number for _, (_, number) in run]
        yield protocol, numbers[0], numbers[-1]


def _namespaced_port(ports: tuple[str, int, int]) -> Record:
    protocol, first, last = ports
    return {"protocol": protocol, "port": first, **({"endPort": last} if last > first else {})}


def _cluster_protocol(ports: tuple[str, int, int]) -> Record:
    protocol, first, last = ports
    port = {"range": {"start": first, "end": last}} if last > first else {"number": first}
    return {protocol.lower(): {"destinationPort": port}}


def _named(namespace: str) -> Record:
    return {"matchLabels": {_NAMESPACE_LABEL: namespace}}


def _collapsed(texts: Iterable[str]) -> list[str]:
    networks: list[Any] = list(map(ip_network, texts))
    by_family = ([each for each in networks if each.version == version] for version in (4, 6))
    return [str(network) for family in by_family for network in collapse_addresses(family)]


def _in_parts(items: list[Any]) -> list[list[Any]]:
    return [items[start : start + _MOST_ITEMS] for start in range(0, len(items), _MOST_ITEMS)]
