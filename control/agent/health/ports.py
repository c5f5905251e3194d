"""The ports on which load balancers ask whether to send to this node."""

from collections.abc import Iterator, Mapping
from functools import partial

from msgspec.structs import replace

from control.agent.health.firewall import health_needs
from control.agent.health.report import CheckedPort, HealthReport
from control.agent.health.servers import HealthServers
from control.agent.http.listeners import BindAddress
from control.agent.loop import Loop, Priority
from control.agent.startup.options import Options
from control.model.cluster import Cluster
from control.model.exposure import NodeContext
from control.model.services import HealthCheck
from dataplane.node.firewall.check import FirewallCheck
from dataplane.node.firewall.needs import Blockage, health_blockages
from dataplane.node.firewall.rules import BaseChain
from dataplane.problems import Problems

RETRY_SECONDS = 1.0

_EVERY_ADDRESS = {4: "0.0.0.0", 6: "::"}


class HealthPorts:
    """Decides what the node's port and each Service's health check node port say. It runs on the loop.

    Until this agent has programmed the node, the datapath is the last agent's, and so are the answers.
    """

    def __init__(
        self, options: Options, cluster: Cluster, loop: Loop, problems: Problems, servers: HealthServers
    ) -> None:
        self._options, self._cluster, self._loop, self._problems = options, cluster, loop, problems
        self._servers = servers
        self._inherited = inherited_report(options, servers.last_report())
        self._followed = (cluster.here, cluster.is_leaving)
        self._has_started = False

    def start(self) -> None:
        if self._options.services:  # otherwise the port is kube-proxy's
            self._has_started = True
            self._serve()
            FirewallCheck(self._problems, self._blockages).run()

    def update(self, changes: Mapping[str, HealthCheck | None]) -> None:
        """Serve again if a health check, the Node or the node-port addresses have changed."""
        followed, self._followed = self._followed, (self._cluster.here, self._cluster.is_leaving)
        if self._has_started and (changes or followed != self._followed):
            self._serve()

    def _blockages(self, chains: list[BaseChain]) -> Iterator[Blockage]:
        """The firewall rules that block a health port. This runs on the firewall check's thread."""
        needs = self._loop.call(partial(health_needs, self._options, self._cluster), Priority.CHANGE)
        return health_blockages(chains, *needs)

    def _serve(self) -> None:
        if self._cluster.here.addresses:
            report = report_of(self._options, self._cluster)
        else:
            checks = (_node_check(self._options), *self._inherited.checks)
            is_leaving = self._inherited.is_leaving or self._cluster.is_leaving
            report = replace(self._inherited, checks=checks, is_leaving=is_leaving)
        first: dict[BindAddress, CheckedPort] = {}
        reasons = {}
        for check in report.checks:
            if first.setdefault(check.address, check) != check:
                reasons[check] = f"it serves {_title(first[check.address])}"
        failures = self._servers.serve(replace(report, checks=tuple(first.values())))
        reasons |= {check: str(error.strerror) for check, error in failures.items()}
        lines = (f"{_title(check)} waits for {check.address}: {reason}" for check, reason in reasons.items())
        self._problems.set("health ports", *lines)
        if failures:
            self._loop.after(RETRY_SECONDS, self._serve)


def report_of(options: Options, cluster: Cluster) -> HealthReport:
    """The answers that the model calls for."""
    checks = [
        CheckedPort(address, service, count)
        for service, check in sorted(cluster.health_checks.items())
        for version, count in check.local_endpoints.items()
        for address in _addresses(cluster.here, version, check.port)
    ]
    return HealthReport(checks=(_node_check(options), *checks), is_leaving=cluster.is_leaving)


def inherited_report(options: Options, last: HealthReport) -> HealthReport:
    """The last agent's report, less the ports that this one's flags leave to others."""
    checks = (check for check in last.checks if check.service or check == _node_check(options))
    return replace(last, checks=tuple(checks) if options.services else ())


def _node_check(options: Options) -> CheckedPort:
    return CheckedPort(BindAddress.of(*options.healthz_bind_address))


def _addresses(here: NodeContext, version: int, port: int) -> list[BindAddress]:
    hosts = sorted(str(address) for address in here.node_port_addresses if address.version == version)
    # Some clouds probe the load balancer's own address, which only a local route gives the node.
    if hosts and version in here.unrestricted_families:
        hosts = [_EVERY_ADDRESS[version]]
    return [BindAddress.of(host, port, v6_only=True) for host in hosts]


def _title(check: CheckedPort) -> str:
    return f"the health check of Service {check.service}" if check.service else "--healthz-bind-address"
