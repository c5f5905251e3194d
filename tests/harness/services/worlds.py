"""Clusters on a real API server, with kube-proxy, the agent or both."""

import itertools
from collections import Counter
from contextlib import ExitStack
from enum import Enum
from functools import partial

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from tests.harness.lab import incumbent, kube_proxy
from tests.harness.lab.api_lab import ApiLab
from tests.harness.world import BACKENDS, World, query

ZONES = {"n1": "a", "n2": "a", "n3": "b"}

_MARKER_IPS = ("10.96.0.99", "fd00:10:96::99")
_SETTLE_SECONDS = 60
# kube-proxy refuses with ICMP errors, of which Linux sends one a second. Type 0 is no error.
_UNLIMITED_ICMP = {"ipv4/icmp_ratemask": "0", "ipv6/icmp/ratemask": "0"}


class Stage(Enum):
    """The way from kube-proxy to the agent, after the first, which has no agent at all."""

    KUBE_PROXY_ALONE = "kube-proxy-alone"
    NO_SERVICES = "no-services"
    BOTH = "both"
    RULES_LEFT = "rules-left"
    AGENT_ALONE = "agent-alone"

    @property
    def has_kube_proxy(self):
        return self in (Stage.KUBE_PROXY_ALONE, Stage.NO_SERVICES, Stage.BOTH)

    @property
    def agent_serves(self):
        return self in (Stage.BOTH, Stage.RULES_LEFT, Stage.AGENT_ALONE)


class ApiWorld(World):
    """A world on a real API server, which can move from one Stage to another.

    Without a `backend`, the reference plugins network the pods.
    """

    tunnelled = False

    def __init__(self, backend, stage):
        super().__init__((backend,) * len(ZONES), lab_type=ApiLab)
        self.backend, self.stage = backend, stage
        self._proxies = None
        self._has_rules = False
        self._sharers, self._shared, self._calls = None, {}, Counter()
        self._marker_ports = itertools.count(10000)
        # The API server might otherwise choose a node port that a later Service asks for.
        self._health_ports = itertools.cycle(range(32700, 32768))

    def prepare(self):
        self.outside.set_sysctls(_UNLIMITED_ICMP)
        for node in self.nodes:
            node.set_sysctls(_UNLIMITED_ICMP)
            manifest = node.manifest()
            manifest["metadata"]["labels"] = {"topology.kubernetes.io/zone": ZONES[node.name]}
            self.lab.apply(manifest)

    def start(self):
        if self.backend:
            self._start_agents()
        else:
            for node in self.nodes:
                incumbent.install_ptp(node)
                incumbent.route_and_masquerade(self.lab, node)

    def __enter__(self):
        super().__enter__()
        self.callback(self._stop_proxies)
        return self

    def move_to(self, stage):
        before, self.stage = self.stage, stage
        if stage.agent_serves != before.agent_serves:
            for node in self.nodes:
                node.stop_agent()
            self._start_agents()
        if not self._proxies and (
            stage.has_kube_proxy or (stage is Stage.RULES_LEFT and not self._has_rules)
        ):
            self._start_proxies()
        if not stage.has_kube_proxy:
            self._stop_proxies()
        if stage is Stage.AGENT_ALONE and self._has_rules:
            for node in self.nodes:
                kube_proxy.remove_rules(node)
            self._has_rules = False

    def begin_test(self, test):
        """Withdraw the last test's Services, unless this is a variant of that test and it changed none.

        Making a Service takes a while here, so the variants share them.
        """
        if test != self._sharers:
            self.withdraw_services()
        self._sharers = test
        self._calls.clear()

    def service(self, *endpoints, **spec):
        call = repr((endpoints, spec))
        self._calls[call] += 1
        key = (call, self._calls[call])
        if key not in self._shared:
            if spec.get("externalTrafficPolicy") == "Local":
                spec["healthCheckNodePort"] = next(self._health_ports)
            self._shared[key] = super().service(*endpoints, **spec)
        return self._shared[key]

    def publish(self, *manifests):
        self._sharers = None
        self._publish(*manifests)
        self.settle()

    def set_endpoints(self, *args, **options):
        self._sharers = None
        super().set_endpoints(*args, **options)
        self.finish_sync()

    def edit(self, service, **spec):
        self._sharers = None
        if "type" in spec:
            del service.manifest["status"]  # the API server allows one only for a load balancer
        super().edit(service, **spec)
        self.finish_sync()

    def withdraw_services(self):
        self._shared.clear()
        super().withdraw_services()

    def finish_sync(self):
        """Wait for kube-proxy's next sync, since it tends UDP flows and health ports only after its rules."""
        if self._proxies:
            self.settle()

    def settle(self):
        port = next(self._marker_ports)
        self.lab.apply(
            objects.service("marker", _MARKER_IPS, [{"port": port}]),
            *(objects.endpoint_slice("marker", f, [self.internet[f]], [{"port": port}]) for f in (4, 6)),
        )
        for node in self.nodes:
            eventually(partial(self._has_marker, node, port), _SETTLE_SECONDS)

    def _has_marker(self, node, port):
        if self.stage.agent_serves:
            markers = [entry for entry in query(node, "services") if entry["port"] == port]
            if [backend["port"] for entry in markers for backend in entry["backends"]] != [port, port]:
                return False
        if not self._proxies:
            return True
        listings = (node.run(f"{program}-save", "-t", "nat") for program in kube_proxy.IPTABLES.values())
        return all(f"--dport {port} " in rules and f":{port}\n" in rules for rules in listings)

    def _start_agents(self):
        for node in self.nodes:
            node.start_agent("--services" if self.stage.agent_serves else "--no-services", wait=False)
        for node in self.nodes:
            node.wait_until_ready()

    def _start_proxies(self):
        self._proxies, self._has_rules = ExitStack(), True
        for node in self.nodes:
            proxy = kube_proxy.KubeProxy(
                node, self.lab.control_plane.kubeconfig, "--iptables-min-sync-period=200ms"
            )
            self._proxies.enter_context(proxy)
        self.settle()

    def _stop_proxies(self):
        proxies, self._proxies = self._proxies, None
        if proxies:
            proxies.close()


class Worlds(ExitStack):
    """Keeps the last cluster running, since the next test most likely wants the same."""

    _current = None

    def get(self, backend, stage):
        if not (self._current and self._current.backend == backend):
            self._current = None
            self.close()
            self._current = self.enter_context(ApiWorld(backend, stage))
        self._current.move_to(stage)
        return self._current


def in_stages(*stages):
    """Runs a test in each stage, on each backend."""
    settings = {
        "-".join(filter(None, [backend, stage.value])): (backend, stage)
        for stage in stages
        for backend in ([None] if stage is Stage.KUBE_PROXY_ALONE else BACKENDS)
    }
    return pytest.mark.parametrize("setting", settings.values(), ids=settings)
