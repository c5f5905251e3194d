"""Keeps the rules of this node's pods up to date, with work in proportion to what changed."""

from collections.abc import Callable, Collection, Iterable, Iterator, Set
from contextlib import suppress
from typing import NamedTuple

from control.model.cluster import Cluster
from control.model.names import KnownPod, Name, Names
from control.model.objects import POLICY_KINDS, Changes, Namespace, Node, ObjectKey, PolicyObject, Service
from control.model.policy.groups import PodCidrGroup, covers
from control.model.policy.multus import attached_interfaces, requested_interfaces
from control.model.policy.output import Output
from control.model.policy.parsing import parse_policy
from control.model.policy.peer_index import PeerChanges, PeerIndex
from control.model.policy.policies import DIRECTIONS, Direction, Policy
from control.model.policy.policy_index import DirectionRules, PolicyIndex, PolicyMatch
from control.model.policy.selectors import Labels
from dataplane.addresses import Address
from dataplane.policy_state import PolicyChanges, Prefix, Rule, RuleAction, Subject, host_prefix
from dataplane.state import Endpoint, FrontendKey, Protocol

# The names that Multus gives, for a pod whose requests we cannot read.
_USUAL_INTERFACES = [f"net{number}" for number in range(1, 9)]
_DNS_PORT = 53


class CompileResult(NamedTuple):
    """The changes for the pods' own interfaces (`primary`) and for Multus' (`secondary`).

    `problems` has an entry for each policy and link that was looked at.
    """

    primary: PolicyChanges
    secondary: PolicyChanges
    problems: dict[ObjectKey | str, tuple[str, ...]]


class InterfaceRules(NamedTuple):
    """The rules of one interface. `networks` is None for a pod's primary interface."""

    ingress: DirectionRules
    egress: DirectionRules
    networks: Set[str] | None = None

    @property
    def has_rules(self) -> bool:
        return any(side.tiers or side.audited_tiers for side in (self.ingress, self.egress))


NO_RULES = InterfaceRules(DirectionRules(), DirectionRules())


class _NameServer(NamedTuple):
    """All that decides which pods may query one DNS server. `ingress` is None if its rules are unknown."""

    address: Prefix
    port: int
    owner: KnownPod | None
    namespace_labels: Labels | None
    ingress: DirectionRules | None


class PolicyCompiler:
    """Compiles all policies into rules for each local pod.

    It learns of pods through `names`, which must still be empty, and of all other objects through `apply`.
    """

    def __init__(
        self, names: Names, *, audit: bool = False, services: bool = True, implies_namespaces: bool = False
    ) -> None:
        self._peer_index = PeerIndex(names, implies_namespaces)
        self._policy_index = PolicyIndex(self._peer_index, spares_cluster_ips=not services, audits=audit)
        self._carries_services = services
        self.primary, self.secondary = Output(self._peer_index, audit), Output(self._peer_index, audit)
        self.primary_rules: dict[str, InterfaceRules] = {}
        self.secondary_rules: dict[str, dict[str, InterfaceRules]] = {}  # by link, then by interface
        self.faulty_policies: dict[ObjectKey, Policy] = {}
        self._changed_policies: list[Policy] = []
        self._problems: dict[ObjectKey | str, tuple[str, ...]] = {}
        self._name_servers: list[_NameServer] | None = []

    def apply(self, changes: Changes) -> None:
        for key, item in changes.items():
            if key.kind in POLICY_KINDS:
                policy = parse_policy(item) if isinstance(item, PolicyObject) else None
                self._problems[key] = policy.faults if policy else ()
                self.faulty_policies.pop(key, None)
                if policy and policy.faults:
                    self.faulty_policies[key] = policy
                self._changed_policies += self._policy_index.set_policy(key, policy)
            elif key.kind is Namespace:
                self._peer_index.set_namespace(key.name, item if isinstance(item, Namespace) else None)
            elif key.kind is Node:
                with suppress(ValueError):  # the cluster's model reports it
                    self._peer_index.set_node(key.name, item if isinstance(item, Node) else None)
            elif key.kind is Service and not self._carries_services:
                with suppress(ValueError):
                    self._peer_index.set_service(str(key), item if isinstance(item, Service) else None)

    def compile(self, dns_backends: Set[Endpoint] | None = frozenset()) -> CompileResult:
        """Return what changed since the last call. `dns_backends` is None if they are not known."""
        changes = self._peer_index.take_changes()
        links = self._affected_links(changes)
        for link in links:
            self._update_link(link)
        servers = self._describe_name_servers(dns_backends)
        if servers != self._name_servers or changes.of_nodes:
            self._name_servers = servers
            links.update(self.primary_rules)
        for link in links:
            rules = self.primary_rules.get(link)
            may_ask = rules is None or self._may_ask_all(self._peer_index.local_pods[link], rules.egress)
            _publish(self.primary, link, rules, may_ask)
        problems, self._problems = self._problems, {}
        return CompileResult(
            self.primary.take_changes(changes), self.secondary.take_changes(changes), problems
        )

    def judge(
        self,
        direction: Direction,
        pod: Address,
        peer: Address,
        protocol: int,
        port: int,
        names: Collection[str] = (),
    ) -> Rule | None:
        """Find the rule that decides for the pod at that address, local or not. Call `compile` first.

        `names` are the domain names, or patterns, for which the pod was given the peer's address.
        """
        if (owner := self._peer_index.names.owner_of(host_prefix(pod))) is None:
            return None
        rules = self._policy_index.rules_for(owner, self._policy_index.matching(owner), direction)
        return rules.judge(host_prefix(peer), protocol, port, self._peer_index, names)

    @property
    def policies(self) -> Collection[Policy]:
        return self._policy_index.policies.values()

    def lacks_objects_for(self, name: Name, uid: str) -> bool:
        """Whether a new pod would be filtered too strictly, because its Pod or Namespace is not known yet."""
        if not self._policy_index.policies:
            return False
        pod = KnownPod(name, None, (), self._peer_index.names.object_of(name, uid))
        is_known = pod.api_object and self._peer_index.labels_of(name.namespace) is not None
        return not is_known and bool(self._policy_index.matching(pod))

    def is_cluster_ip(self, address: Address) -> bool:
        """Whether the address is a ClusterIP. They are tracked here only under --no-services."""
        return host_prefix(address) in self._peer_index.cluster_ips.names_at

    def _affected_links(self, changes: PeerChanges) -> set[str]:
        policies, self._changed_policies = (
            [*self._changed_policies, *self._policy_index.outdated_by(changes)],
            [],
        )
        links = set(changes.links)
        if policies or changes.namespaces:
            links.update(
                link
                for link, pod in self._peer_index.local_pods.items()
                if link in links
                or pod.name.namespace in changes.namespaces
                or any(self._policy_index.match(policy, pod) for policy in policies)
            )
        return links

    def _update_link(self, link: str) -> None:
        former = self.secondary_rules.pop(link, {})
        self.primary_rules.pop(link, None)
        self._problems[link] = ()
        if pod := self._peer_index.local_pods.get(link):
            matching = self._policy_index.matching(pod)
            self.primary_rules[link] = self._interface_rules(pod, matching, None)
            if by_interface := dict(self._secondary_interfaces(pod, matching)):
                self.secondary_rules[link] = by_interface
        present = self.secondary_rules.get(link, {})
        for interface in former.keys() | present.keys():
            _publish(self.secondary, f"{link}/{interface}", present.get(interface), True)

    def _interface_rules(
        self, pod: KnownPod, matching: list[PolicyMatch], networks: Set[str] | None
    ) -> InterfaceRules:
        ingress, egress = (self._policy_index.rules_for(pod, matching, each, networks) for each in DIRECTIONS)
        return InterfaceRules(ingress, egress, networks)

    def _secondary_interfaces(
        self, pod: KnownPod, matching: list[PolicyMatch]
    ) -> Iterator[tuple[str, InterfaceRules]]:
        """Yield the rules of each secondary interface.

        Those that the pod only requests count too, since Multus creates them before it reports them.
        """
        governed = {network for policy, _ in matching for network in policy.networks or ()}
        networks_of: dict[str, set[str]] = {}
        is_complete = pod.api_object is not None
        for read in (requested_interfaces, attached_interfaces):
            try:
                for interface in read(pod.api_object) if pod.api_object else ():
                    networks_of.setdefault(interface.name, set()).add(interface.network)
            except ValueError as error:
                is_complete = False
                if governed:
                    self._problems[pod.link] += (
                        f"Pod {pod.name}: {error}; its secondary interfaces fail closed",
                    )
        networks_of.pop("", None)  # a device that the kernel does not drive
        for name, networks in networks_of.items():
            yield name, self._interface_rules(pod, matching, networks)
        if governed and not is_complete:
            closed = self._interface_rules(
                pod, [PolicyMatch(policy, sure=False) for policy, _ in matching], governed
            )
            yield from ((name, closed) for name in _USUAL_INTERFACES if name not in networks_of)

    def _describe_name_servers(self, backends: Set[Endpoint] | None) -> list[_NameServer] | None:
        if not self._policy_index.policies:
            return []
        return (
            None if backends is None else sorted(map(self._name_server, backends), key=lambda each: each[:2])
        )

    def _name_server(self, backend: Endpoint) -> _NameServer:
        address = host_prefix(backend.address)
        if (owner := self._peer_index.names.owner_of(address)) is None:
            is_unknown_pod = covers(PodCidrGroup(), address, self._peer_index)
            return _NameServer(
                address, backend.port, None, None, None if is_unknown_pod else DirectionRules()
            )
        ingress = self._policy_index.rules_for(owner, self._policy_index.matching(owner), "ingress")
        return _NameServer(
            address, backend.port, owner, self._peer_index.labels_of(owner.name.namespace), ingress
        )

    def _may_ask_all(self, pod: KnownPod, egress: DirectionRules) -> bool:
        """Whether policy lets the pod query every DNS server.

        Only then may it use the DNS cache, since a cached answer passes no rule.
        """
        return self._name_servers is not None and all(
            server.ingress is not None
            and self._allows(egress, server.address, server.port)
            and self._allows(server.ingress, own, server.port)
            for server in self._name_servers
            for own in pod.prefixes
            if len(own) == len(server.address)
        )

    def _allows(self, rules: DirectionRules, peer: Prefix, port: int) -> bool:
        rule = rules.judge(peer, Protocol.UDP, port, self._peer_index)
        return rule is None or rule.action is RuleAction.ALLOW or rule.is_audited


def _publish(output: Output, key: str, rules: InterfaceRules | None, may_use_dns_cache: bool) -> None:
    ingress, egress, _ = rules or NO_RULES
    subject = Subject(
        ingress.ruleset, egress.ruleset, may_use_dns_cache, ingress.audited_ruleset, egress.audited_ruleset
    )
    output.set_subject(key, subject, ingress.definitions | egress.definitions)


def dns_backends(
    servers: Iterable[Address], cluster: Cluster, is_cluster_ip: Callable[[Address], bool]
) -> set[Endpoint] | None:
    """Resolve DNS servers to their endpoints. Returns None if one is a Service that `cluster` lacks."""
    found: set[Endpoint] = set()
    for server in servers:
        exposure = cluster.exposures.get(FrontendKey(server, _DNS_PORT, Protocol.UDP))
        if exposure is None and is_cluster_ip(server):
            return None
        found.update((exposure and exposure.frontend.backends) or [Endpoint(server, _DNS_PORT)])
    return found
