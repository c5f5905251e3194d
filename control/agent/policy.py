"""Hands what the policy compiler makes to those that enforce it."""

import time
from collections.abc import Callable, Iterable, Mapping

from control.agent.dns import servers_to_cache
from control.agent.policy_refusals import CLOSED, Refusal
from control.agent.startup.options import Options
from control.model.cluster import Cluster
from control.model.names import Name, Names
from control.model.objects import Changes, EndpointSlice, ObjectKey, Service
from control.model.policy.compiler import PolicyCompiler, dns_backends
from control.model.policy.policies import Direction, Policy
from dataplane.addresses import Address
from dataplane.backend import Backend
from dataplane.cni.protocol import CniRequest
from dataplane.errors import DataplaneError
from dataplane.node.veth import Netns
from dataplane.policy.secondary.enforcer import SecondaryPolicy
from dataplane.policy_state import PolicyChanges, Rule, Subject
from dataplane.problems import Problems

_RULE_MEMORY_SECONDS = 600
_NOT_IN_FORCE = "network policy"
_FULL_MAPS = "full policy maps"  # the eBPF backend's subject

AnnounceFaults = Callable[[Mapping[ObjectKey, Policy]], None]


class PolicyEnforcer:
    """All but `rule_named` and the flags is for the loop's thread.

    Until it has all objects, current or last known, nothing is sent, so what an earlier agent left stays.
    """

    def __init__(
        self, options: Options, cluster: Cluster, problems: Problems, announce: AnnounceFaults
    ) -> None:
        self.mode = options.network_policy
        self.compiler = PolicyCompiler(
            Names(options.node_name, options.limits, lambda: 0) if self.mode == "off" else cluster.names,
            audit=self.mode == "audit",
            services=options.services,
            implies_namespaces=options.manifests is not None,
        )
        self.secondary = SecondaryPolicy(
            options.secondary_icmp_types, options.secondary_icmpv6_types, problems, options.limits
        )
        self.is_in_force = False
        self._options, self._cluster, self._problems = options, cluster, problems
        self._dns_services = cluster if options.services else Cluster(options.node_name, options.limits)
        self._has_objects = self._is_current = self.mode == "off"
        self._has_pods = False
        self._announce = announce
        self._announced: dict[ObjectKey, Policy] = {}
        self._faulty_links: set[str] = set()
        self._refusal: Refusal | None = None
        self._backend: Backend | None = None
        self._informed: Backend | None = None
        self._secondary_knows: dict[str, Netns] | None = None
        self._namespaces: dict[str, Netns] = {}
        self._rules: dict[int, Rule] = {}
        self._older_rules: dict[int, Rule] = {}
        self._next_forgetting = time.monotonic() + _RULE_MEMORY_SECONDS

    @property
    def is_synced(self) -> bool:
        return self._is_current and self._has_pods

    @property
    def is_failing(self) -> bool:
        return self._has_objects and self._has_pods and not self.is_in_force

    def fault_counts(self) -> dict[str, int]:
        """What fails closed, by cause."""
        return {
            "policy": len(self.compiler.faulty_policies),
            "pod": len(self._faulty_links),
            "kernel": int(self._refusal is not None or self._problems.has(_FULL_MAPS)),
        }

    def use(self, backend: Backend) -> None:
        self._backend = backend
        self.update()

    def note_objects_complete(self, *, is_current: bool) -> None:
        self._has_objects = True
        self._is_current |= is_current
        self.update()

    def note_pods_adopted(self) -> None:
        self._has_pods = True
        self.update()

    def apply(self, changes: Changes) -> None:
        """After the cluster's model has had them."""
        if self.mode == "off":
            return
        self.compiler.apply(changes)
        if self._dns_services is not self._cluster:
            kinds = (Service, EndpointSlice)
            self._dns_services.apply(
                {
                    key: item
                    for key, item in changes.items()
                    if key.namespace == "kube-system" and key.kind in kinds
                }
            )
        self.update()

    def add_pod(self, link: str, namespace: Netns) -> None:
        """After the cluster's model has the pod. Raises DataplaneError if it would run unfiltered."""
        self._namespaces[link] = namespace
        if failure := self._send():
            raise failure
        if self._refusal and link in (self._refusal.closed or ()):
            raise self._refusal.error

    def remove_pod(self, link: str) -> None:
        self._namespaces.pop(link, None)
        self.update()

    def update(self) -> None:
        self._send()

    def maintain(self) -> bytes:
        """Gives the records of what was denied on secondary interfaces."""
        if self.is_failing:
            self._send(even_nothing=True)
        if time.monotonic() > self._next_forgetting:
            self._next_forgetting = time.monotonic() + _RULE_MEMORY_SECONDS
            feeds = (self.compiler.primary, self.compiler.secondary)
            present = _rules_of(subject for feed in feeds for subject in feed.state.subjects.values())
            self._older_rules = self._rules
            self._rules = present
        return self.secondary.maintain()

    def require_synced(self) -> None:
        if not self.is_synced:
            raise DataplaneError("the agent has not read the cluster's policies yet; `dpctl status` says why")

    def would_guess(self, request: CniRequest) -> bool:
        return self.compiler.lacks_objects_for(Name(request.pod_namespace, request.pod_name), request.pod_uid)

    def rule_named(self, rule_id: int) -> Rule | None:
        """Also one that was removed in the last minutes."""
        return CLOSED if rule_id == CLOSED.id else self._rules.get(rule_id) or self._older_rules.get(rule_id)

    def judge(
        self, direction: Direction, pod: Address, peer: Address, protocol: int, port: int
    ) -> Rule | None:
        """The rule that decides for any pod of the cluster. None allows."""
        self.require_synced()
        return self.compiler.judge(direction, pod, peer, protocol, port)

    def _send(self, *, even_nothing: bool = False) -> DataplaneError | None:
        """Returns why the backend could not take the changes. It keeps them, and tries again."""
        if not (self._has_objects and self._has_pods) or (backend := self._backend) is None:
            return None
        servers = servers_to_cache(self._options, self._cluster.dns_servers)
        primary, secondary, problems = self.compiler.compile(
            dns_backends(servers, self._dns_services, self.compiler.is_cluster_ip)
        )
        for subject, lines in problems.items():
            self._problems.set(("policy", subject), *lines)
            if isinstance(subject, str):
                (self._faulty_links.add if lines else self._faulty_links.discard)(subject)
        if self._is_current and self._announced != self.compiler.faulty_policies:
            self._announced = dict(self.compiler.faulty_policies)
            self._announce(self._announced)
        self._rules.update(_rules_of([*primary.subjects.values(), *secondary.subjects.values()]))
        if backend is not self._informed:
            self._informed, primary, even_nothing = backend, self.compiler.primary.state.as_changes(), True
            self._refusal = None
        failure = None
        if even_nothing or not _is_empty(primary):
            failure = self._send_primary(backend, primary)
        if self._secondary_knows != self._namespaces or not _is_empty(secondary):
            self._secondary_knows = dict(self._namespaces)
            try:
                self.secondary.update(secondary, self._namespaces)
            except DataplaneError as error:  # it reports this itself, and tries again
                return failure or error
        return failure

    def _send_primary(self, backend: Backend, changes: PolicyChanges) -> DataplaneError | None:
        if self._refusal is None:
            try:
                backend.update_policy(changes)
            except DataplaneError as error:
                self._refusal = Refusal(backend, self.compiler.primary.state, error)
        elif self._refusal.follow(changes):
            self._refusal = None
        self.is_in_force = self._refusal is None
        if (refusal := self._refusal) is None:
            self._problems.clear(_NOT_IN_FORCE)
            return None
        lines = [f"network policy is not in force as it is written: {refusal.error}"]
        if refusal.closed:
            links = ", ".join(sorted(refusal.closed))
            lines.append(f"the pods with the largest rules are closed. Their links: {links}")
        self._problems.set(_NOT_IN_FORCE, *lines)
        return None if refusal.closed else refusal.error


def _is_empty(changes: PolicyChanges) -> bool:
    return not (changes.groups or changes.subjects)


def _rules_of(subjects: Iterable[Subject | None]) -> dict[int, Rule]:
    """Pods share most of their rules, and an id takes a while to compute."""
    distinct = {id(rule): rule for subject in filter(None, subjects) for rule in subject.rules}
    return {rule.id: rule for rule in distinct.values()}
