"""Enforcing network policy: what the compiler makes goes to the backend and to the pods' own tables."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Protocol

from control.agent.dns import servers_to_cache
from control.agent.lifecycle import Freshness, Lifecycle
from control.agent.policy.domain_names import DomainNames
from control.agent.policy.fail_closed import DENY_ALL, FailClosed
from control.agent.startup.options import Options
from control.model.cluster import Cluster
from control.model.names import Name, Names
from control.model.objects import Changes, EndpointSlice, ObjectKey, Service
from control.model.policy.compiler import NO_RULES, InterfaceRules, PolicyCompiler, dns_backends
from control.model.policy.policies import Direction, Policy
from dataplane.addresses import Address
from dataplane.backend import Backend
from dataplane.cni.protocol import CniRequest
from dataplane.errors import DataplaneError
from dataplane.node.veth import Netns
from dataplane.observation import Totals
from dataplane.policy.secondary.enforcer import SecondaryPolicy
from dataplane.policy_state import PolicyChanges, Rule, Subject
from dataplane.problems import Problems
from dataplane.state import Endpoint

_RULE_MEMORY_SECONDS = 600
_NOT_IN_FORCE = "network policy"
_FULL_MAPS = "full policy maps"  # the eBPF backend's subject

AnnounceFaults = Callable[[Mapping[ObjectKey, Policy]], None]


class PolicyReader(Protocol):
    """What queries and metrics may ask of a `PolicyEnforcer`, which describes each member."""

    @property
    def is_in_force(self) -> bool: ...

    def fault_counts(self) -> dict[str, int]: ...

    def with_secondary_drops(self, totals: Totals) -> Totals: ...

    def require_synced(self) -> None: ...

    def rules_of(self, link: str) -> tuple[InterfaceRules, Mapping[str, InterfaceRules]]: ...

    def rule_named(self, rule_id: int) -> Rule | None: ...

    def judge(
        self,
        direction: Direction,
        pod: Address,
        peer: Address,
        protocol: int,
        port: int,
        names: Collection[str] = (),
    ) -> Rule | None: ...

    @property
    def policies(self) -> Collection[Policy]: ...

    def dns_endpoints(self, servers: Iterable[Address]) -> set[Endpoint] | None: ...

    def patterns_of(self, link: str) -> frozenset[str]: ...

    def learned_for(self, link: str, address: Address) -> set[str]: ...

    def last_change_of(self, link: str) -> float: ...


class PolicyEnforcer:
    """Compiles the policies for the local pods, and sends the changes on. It runs on the loop's thread.

    It sends nothing until it has the pods and all objects, so the rules of an earlier agent stay till then.
    """

    def __init__(
        self,
        options: Options,
        lifecycle: Lifecycle,
        cluster: Cluster,
        problems: Problems,
        announce: AnnounceFaults,
        domain_names: DomainNames,
    ) -> None:
        self._domain_names = domain_names
        self.patterns_of, self.learned_for = domain_names.patterns_of, domain_names.learned_for
        self.last_change_of, self.inherit_learned = domain_names.last_change_of, domain_names.inherit
        self._mode = options.network_policy
        self._compiler = PolicyCompiler(
            Names(options.node_name, options.limits, lambda: 0) if self._mode == "off" else cluster.names,
            audit=self._mode == "audit",
            services=options.services,
            implies_namespaces=options.manifests is not None,
        )
        self._secondary = SecondaryPolicy(
            options.secondary_icmp_types, options.secondary_icmpv6_types, problems, options.limits
        )
        self.is_in_force = False
        self._options, self._cluster, self._problems = options, cluster, problems
        self._dns_services = cluster if options.services else Cluster(options.node_name, options.limits)
        self._lifecycle = lifecycle
        self._announce = announce
        self._announced: dict[ObjectKey, Policy] = {}
        self._faulty_links: set[str] = set()
        self._fail_closed: FailClosed | None = None
        self._backend: Backend | None = None
        self._informed: Backend | None = None
        self._namespaces_sent: dict[str, Netns] | None = None
        self._namespaces: dict[str, Netns] = {}
        self._rules: dict[int, Rule] = {}
        self._older_rules: dict[int, Rule] = {}
        self._next_forgetting = time.monotonic() + _RULE_MEMORY_SECONDS

    @property
    def is_failing(self) -> bool:
        """Whether the kernel should hold the policies by now, and does not."""
        return self._lifecycle.can_compile_policy(Freshness.LAST_KNOWN) and not self.is_in_force

    def fault_counts(self) -> dict[str, int]:
        """The number of faults that make policy fail closed, by cause. Any thread may ask."""
        return {
            "policy": len(self._compiler.faulty_policies),
            "pod": len(self._faulty_links),
            "kernel": int(self._fail_closed is not None or self._problems.has(_FULL_MAPS)),
        }

    def with_secondary_drops(self, totals: Totals) -> Totals:
        """The backend's totals, plus what was dropped on secondary interfaces. Any thread may ask."""
        return self._secondary.add_to(totals)

    def use(self, backend: Backend) -> None:
        self._backend = backend
        self.update()

    def apply(self, changes: Changes) -> None:
        """Follow changes of objects, which the cluster's model must have had already."""
        if self._mode == "off":
            return
        self._compiler.apply(changes)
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
        """Put the rules of a pod in force, once the model has it. Raises if it would run unfiltered."""
        self._namespaces[link] = namespace
        if failure := self._send():
            raise failure
        if self._fail_closed and link in (self._fail_closed.denied_links or ()):
            raise self._fail_closed.error

    def remove_pod(self, link: str) -> None:
        self._namespaces.pop(link, None)
        self.update()

    def update(self) -> None:
        """Send whatever has changed."""
        self._send()

    def maintain(self) -> bytes:
        """Retry what failed. Returns the flow records of what was denied on secondary interfaces."""
        if self.is_failing:
            self._send(even_nothing=True)
        if time.monotonic() > self._next_forgetting:
            self._next_forgetting = time.monotonic() + _RULE_MEMORY_SECONDS
            outputs = (self._compiler.primary, self._compiler.secondary)
            present = _rules_of(subject for output in outputs for subject in output.state.subjects.values())
            self._older_rules = self._rules
            self._rules = present
        self._domain_names.maintain()
        return self._secondary.maintain()

    def require_synced(self) -> None:
        if not self._lifecycle.can_compile_policy(Freshness.CURRENT):
            raise DataplaneError("the agent has not read the cluster's policies yet; `dpctl status` says why")

    def rules_of(self, link: str) -> tuple[InterfaceRules, Mapping[str, InterfaceRules]]:
        """The rules of a local pod: those of its primary interface, and those of each secondary one."""
        return self._compiler.primary_rules.get(link, NO_RULES), self._compiler.secondary_rules.get(link, {})

    def lacks_objects_for(self, request: CniRequest) -> bool:
        """Whether the rules of this new pod depend on a Pod or Namespace that has not arrived yet."""
        return self._compiler.lacks_objects_for(
            Name(request.pod_namespace, request.pod_name), request.pod_uid
        )

    def rule_named(self, rule_id: int) -> Rule | None:
        """The rule with this id, even if it was removed in the last minutes. Any thread may ask."""
        return (
            DENY_ALL if rule_id == DENY_ALL.id else self._rules.get(rule_id) or self._older_rules.get(rule_id)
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
        """The rule that decides on a connection of any pod of the cluster. Without one, it is allowed."""
        self.require_synced()
        return self._compiler.judge(direction, pod, peer, protocol, port, names)

    @property
    def policies(self) -> Collection[Policy]:
        return self._compiler.policies

    def dns_endpoints(self, servers: Iterable[Address]) -> set[Endpoint] | None:
        """What policy sees of queries to these servers, or None if that is not known."""
        return dns_backends(servers, self._dns_services, self._compiler.is_cluster_ip)

    def _send(self, *, even_nothing: bool = False) -> DataplaneError | None:
        """Compile and send the changes. Returns the error of a backend, which keeps them and tries again."""
        if not self._lifecycle.can_compile_policy(Freshness.LAST_KNOWN) or (backend := self._backend) is None:
            return None
        servers = servers_to_cache(self._options, self._cluster.dns_servers)
        primary, secondary, problems = self._compiler.compile(self.dns_endpoints(servers))
        for subject, lines in problems.items():
            self._problems.set(("policy", subject), *lines)
            if isinstance(subject, str):
                (self._faulty_links.add if lines else self._faulty_links.discard)(subject)
        is_current = self._lifecycle.policy_objects is Freshness.CURRENT
        if is_current and self._announced != self._compiler.faulty_policies:
            self._announced = dict(self._compiler.faulty_policies)
            self._announce(self._announced)
        self._rules.update(_rules_of([*primary.subjects.values(), *secondary.subjects.values()]))
        if backend is not self._informed:
            self._informed, primary, even_nothing = backend, self._compiler.primary.state.as_changes(), True
            self._fail_closed = None
        failure = None
        if even_nothing or not _is_empty(primary):
            with self._domain_names.following(backend.learned_addresses, primary.subjects, self._path_of):
                failure = self._send_primary(backend, primary)
        if self._namespaces_sent != self._namespaces or not _is_empty(secondary):
            self._namespaces_sent = dict(self._namespaces)
            try:
                self._secondary.update(secondary, self._namespaces)
            except DataplaneError as error:  # it reports this itself, and tries again
                return failure or error
        return failure

    def _path_of(self, link: str) -> Path | None:
        namespace = self._namespaces.get(link)
        return Path(namespace.path) if namespace and namespace.is_reachable() else None

    def _send_primary(self, backend: Backend, changes: PolicyChanges) -> DataplaneError | None:
        if self._fail_closed is None:
            try:
                backend.update_policy(changes)
            except DataplaneError as error:
                self._fail_closed = FailClosed(backend, self._compiler.primary.state, error)
        elif self._fail_closed.follow(changes):
            self._fail_closed = None
        self.is_in_force = self._fail_closed is None
        if (fail_closed := self._fail_closed) is None:
            self._problems.clear(_NOT_IN_FORCE)
            return None
        lines = [f"network policy is not in force as it is written: {fail_closed.error}"]
        if fail_closed.denied_links:
            links = ", ".join(sorted(fail_closed.denied_links))
            lines.append(f"the pods with the largest rules are closed. Their links: {links}")
        elif fail_closed.denied_links is not None:
            lines.append("the policies under audit record nothing meanwhile")
        self._problems.set(_NOT_IN_FORCE, *lines)
        return fail_closed.error if fail_closed.denied_links is None else None


def _is_empty(changes: PolicyChanges) -> bool:
    return not (changes.groups or changes.subjects)


def _rules_of(subjects: Iterable[Subject | None]) -> dict[int, Rule]:
    """The subjects' rules by id. Pods share most of their rules, and an id takes a while to compute."""
    present = list(filter(None, subjects))
    distinct = {id(rule): rule for subject in present for rule in subject.rules}
    patterns = frozenset[str]().union(*{subject.patterns for subject in present})
    by_pattern = {
        rule.id_for(pattern): narrowed
        for rule in distinct.values()
        for pattern in (patterns if rule.domain_names else ())
        if (narrowed := rule.narrowed_to([pattern]))
    }
    return by_pattern | {rule.id: rule for rule in distinct.values() if not rule.domain_names}
