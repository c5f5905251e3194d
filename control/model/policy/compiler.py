"""Keeps the rules of this node's pods up to date, with work in proportion to what changed."""

from collections.abc import Iterator, Set
from contextlib import suppress
from typing import NamedTuple

from control.model.names import KnownPod, Name, Names
from control.model.objects import POLICY_KINDS, Changes, Namespace, Node, ObjectKey, PolicyObject, Service
from control.model.policy.groups import PodCidrs, covers
from control.model.policy.multus import attached_interfaces, requested_interfaces
from control.model.policy.output import Output
from control.model.policy.peer_index import PeerChanges, PeerIndex
from control.model.policy.policies import DIRECTIONS, Direction, Policy
from control.model.policy.policy_index import DirectionRules, Match, PolicyIndex
from control.model.policy.reading import read_policy
from control.model.policy.selectors import Labels
from dataplane.addresses import Address
from dataplane.policy_state import Action, PolicyChanges, Prefix, Rule, Subject, host_prefix
from dataplane.state import Endpoint, Protocol

# The names that Multus gives, for a pod whose requests we cannot read.
_USUAL_INTERFACES = [f"net{number}" for number in range(1, 9)]


class Outcome(NamedTuple):
    """`problems` has an entry for each policy and link that was looked at."""

    primary: PolicyChanges
    secondary: PolicyChanges
    problems: dict[ObjectKey | str, tuple[str, ...]]


class InterfaceRules(NamedTuple):
    """The rules of one interface. The pod's own has no `networks`."""

    ingress: DirectionRules
    egress: DirectionRules
    networks: Set[str] | None = None

    @property
    def has_rules(self) -> bool:
        return bool(self.ingress.tiers or self.egress.tiers)


NO_RULES = InterfaceRules(DirectionRules(), DirectionRules())


class _NameServer(NamedTuple):
    """All that decides who may ask it. Without `ingress`, that is not known."""

    address: Prefix
    port: int
    owner: KnownPod | None
    namespace_labels: Labels | None
    ingress: DirectionRules | None


class Compiler:
    """It hears of pods through `names`, which must be empty yet, and of all else through `apply`."""

    def __init__(
        self, names: Names, *, audit: bool = False, services: bool = True, implies_namespaces: bool = False
    ) -> None:
        self._census = PeerIndex(names, implies_namespaces)
        self._rulebook = PolicyIndex(self._census, spares_cluster_ips=not services)
        self._carries_services = services
        self.primary, self.secondary = Output(self._census, audit), Output(self._census, audit)
        self.primary_rules: dict[str, InterfaceRules] = {}
        self.secondary_rules: dict[str, dict[str, InterfaceRules]] = {}  # by link, then by interface
        self.faulty_policies: dict[ObjectKey, Policy] = {}
        self._changed_policies: list[Policy] = []
        self._problems: dict[ObjectKey | str, tuple[str, ...]] = {}
        self._name_servers: list[_NameServer] | None = []

    def apply(self, changes: Changes) -> None:
        for key, item in changes.items():
            if key.kind in POLICY_KINDS:
                policy = read_policy(item) if isinstance(item, PolicyObject) else None
                self._problems[key] = policy.faults if policy else ()
                self.faulty_policies.pop(key, None)
                if policy and policy.faults:
                    self.faulty_policies[key] = policy
                self._changed_policies += self._rulebook.set_policy(key, policy)
            elif key.kind is Namespace:
                self._census.set_namespace(key.name, item if isinstance(item, Namespace) else None)
            elif key.kind is Node:
                with suppress(ValueError):  # the cluster's model reports it
                    self._census.set_node(key.name, item if isinstance(item, Node) else None)
            elif key.kind is Service and not self._carries_services:
                with suppress(ValueError):
                    self._census.set_service(str(key), item if isinstance(item, Service) else None)

    def compile(self, dns_backends: Set[Endpoint] | None = frozenset()) -> Outcome:
        """What changed since the last call. `dns_backends` is None if they are not known."""
        news = self._census.take_news()
        links = self._affected_links(news)
        for link in links:
            self._update_link(link)
        servers = self._describe_name_servers(dns_backends)
        if servers != self._name_servers or news.of_nodes:
            self._name_servers = servers
            links.update(self.primary_rules)
        for link in links:
            rules = self.primary_rules.get(link)
            may_ask = rules is None or self._may_ask_all(self._census.local_pods[link], rules.egress)
            _publish(self.primary, link, rules, may_ask)
        problems, self._problems = self._problems, {}
        return Outcome(self.primary.take_changes(news), self.secondary.take_changes(news), problems)

    def judge(
        self, direction: Direction, pod: Address, peer: Address, protocol: int, port: int
    ) -> Rule | None:
        """The rule that decides for the pod at that address, local or not. Call `compile` first."""
        if (owner := self._census.names.owner_of(host_prefix(pod))) is None:
            return None
        rules = self._rulebook.rules_for(owner, self._rulebook.matching(owner), direction)
        return rules.judge(host_prefix(peer), protocol, port, self._census)

    def would_guess(self, name: Name, uid: str) -> bool:
        """Whether a pod that came now would be filtered more than its missing objects may ask for."""
        if not self._rulebook.policies:
            return False
        pod = KnownPod(name, None, (), self._census.names.object_of(name, uid))
        is_known = pod.described and self._census.labels_of(name.namespace) is not None
        return not is_known and bool(self._rulebook.matching(pod))

    def is_cluster_ip(self, address: Address) -> bool:
        """Only known where another proxy carries Services."""
        return host_prefix(address) in self._census.cluster_ips.names_at

    def _affected_links(self, news: PeerChanges) -> set[str]:
        policies, self._changed_policies = [*self._changed_policies, *self._rulebook.outdated_by(news)], []
        links = set(news.links)
        if policies or news.namespaces:
            links.update(
                link
                for link, pod in self._census.local_pods.items()
                if link in links
                or pod.name.namespace in news.namespaces
                or any(self._rulebook.match(policy, pod) for policy in policies)
            )
        return links

    def _update_link(self, link: str) -> None:
        former = self.secondary_rules.pop(link, {})
        self.primary_rules.pop(link, None)
        self._problems[link] = ()
        if pod := self._census.local_pods.get(link):
            matching = self._rulebook.matching(pod)
            self.primary_rules[link] = self._interface_rules(pod, matching, None)
            if by_interface := dict(self._secondary_interfaces(pod, matching)):
                self.secondary_rules[link] = by_interface
        present = self.secondary_rules.get(link, {})
        for interface in former.keys() | present.keys():
            _publish(self.secondary, f"{link}/{interface}", present.get(interface), True)

    def _interface_rules(
        self, pod: KnownPod, matching: list[Match], networks: Set[str] | None
    ) -> InterfaceRules:
        ingress, egress = (self._rulebook.rules_for(pod, matching, each, networks) for each in DIRECTIONS)
        return InterfaceRules(ingress, egress, networks)

    def _secondary_interfaces(
        self, pod: KnownPod, matching: list[Match]
    ) -> Iterator[tuple[str, InterfaceRules]]:
        """Those that the pod asks for count too, since Multus makes them before it reports them."""
        governed = {network for policy, _ in matching for network in policy.networks or ()}
        networks_of: dict[str, set[str]] = {}
        is_complete = pod.described is not None
        for read in (requested_interfaces, attached_interfaces):
            try:
                for interface in read(pod.described) if pod.described else ():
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
                pod, [Match(policy, sure=False) for policy, _ in matching], governed
            )
            yield from ((name, closed) for name in _USUAL_INTERFACES if name not in networks_of)

    def _describe_name_servers(self, backends: Set[Endpoint] | None) -> list[_NameServer] | None:
        if not self._rulebook.policies:
            return []
        return (
            None if backends is None else sorted(map(self._name_server, backends), key=lambda each: each[:2])
        )

    def _name_server(self, backend: Endpoint) -> _NameServer:
        address = host_prefix(backend.address)
        if (owner := self._census.names.owner_of(address)) is None:
            is_stranger = covers(PodCidrs(), address, self._census)
            return _NameServer(address, backend.port, None, None, None if is_stranger else DirectionRules())
        ingress = self._rulebook.rules_for(owner, self._rulebook.matching(owner), "ingress")
        return _NameServer(
            address, backend.port, owner, self._census.labels_of(owner.name.namespace), ingress
        )

    def _may_ask_all(self, pod: KnownPod, egress: DirectionRules) -> bool:
        """A cached answer passes no rule, so only a pod that may ask every name server gets one."""
        return self._name_servers is not None and all(
            server.ingress is not None
            and self._allows(egress, server.address, server.port)
            and self._allows(server.ingress, own, server.port)
            for server in self._name_servers
            for own in pod.prefixes
            if len(own) == len(server.address)
        )

    def _allows(self, rules: DirectionRules, peer: Prefix, port: int) -> bool:
        rule = rules.judge(peer, Protocol.UDP, port, self._census)
        return rule is None or rule.action is Action.ALLOW


def _publish(feed: Output, key: str, rules: InterfaceRules | None, may_use_dns_cache: bool) -> None:
    ingress, egress, _ = rules or NO_RULES
    subject = Subject(ingress.ruleset, egress.ruleset, may_use_dns_cache)
    feed.set_subject(key, subject, ingress.definitions | egress.definitions)
