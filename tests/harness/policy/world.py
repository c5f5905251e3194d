"""A node of each backend, with pods in two namespaces, and probes that are sent all at once."""

import json
import select
import socket
import time
from contextlib import ExitStack
from typing import NamedTuple

from control.lab.traffic import EchoServer
from dataplane.addresses import parse_address
from tests.harness.probes import FRESH_PORTS, SILENCE
from tests.harness.world import PORT, World

NAMESPACES = ("default", "other")
PORTS = (PORT, 9090)
FAMILIES = (4, 6)
PROTOCOLS = ("tcp", "udp")
PATIENCE = 20
LEAST_TTL = 3


class PolicyWorld(World):
    """A world with three pods a node: two in `default`, then one in `other`. Each has the label `name`."""

    def __init__(self):
        super().__init__(["ebpf", "netlink"], f"--domain-names-min-ttl={LEAST_TTL}s")
        self._policies = []

    def _populate(self):
        super()._populate()
        self.pod(self.n2, "fourth")
        for node in self.nodes:
            self.pod(node, f"stranger-{node.name}", namespace="other")
        self.pods = list(self.lab.pods)
        for host in (*self.pods, *self.nodes, self.outside):
            self.enter_context(EchoServer(host, PORTS[1]))
        self.reset()

    def enforce(self, *policies):
        """Replace the policies in force with these."""
        self.lab.delete(*self._policies)
        self._policies = policies
        self.lab.apply(*policies)
        self.settle()

    def reset(self):
        for pod in self.pods:
            pod.labels = {"name": pod.name}
        self.lab.apply(*(each.manifest() for each in (*self.pods, *self.nodes)))
        self.withdraw_services()
        self.enforce()


class PolicyProbe(NamedTuple):
    """One connection to try."""

    client: object
    address: str
    port: int = PORT
    protocol: str = "tcp"


def answered(probes, expected):
    """Send all probes at once, and return those answered. Only the `expected` are waited for long."""
    with ExitStack() as stack:
        waiting, poll, found = {}, select.poll(), set()
        for probe in probes:
            is_tcp = probe.protocol == "tcp"
            kind = socket.SOCK_STREAM if is_tcp else socket.SOCK_DGRAM
            end = stack.enter_context(probe.client.socket(parse_address(probe.address).version, kind))
            end.setblocking(False)
            if not is_tcp:
                end.bind(("", next(FRESH_PORTS)))
            end.connect_ex((probe.address, probe.port))
            if not is_tcp:
                end.send(b"?")
            poll.register(end, select.POLLOUT if is_tcp else select.POLLIN)
            waiting[end.fileno()] = probe
        began = time.monotonic()
        while (waited := time.monotonic() - began) < SILENCE or (expected - found and waited < PATIENCE):
            for descriptor, events in poll.poll(20):
                assert not events & select.POLLERR, f"{waiting[descriptor]} was refused"
                poll.unregister(descriptor)
                found.add(waiting[descriptor])
        return found


def check(*, allowed=(), denied=()):
    assert answered([*denied, *allowed], set(allowed)) == set(allowed)


def probes(client, addresses, port=PORT):
    return [PolicyProbe(client, addresses[family], port, each) for family in FAMILIES for each in PROTOCOLS]


def audited(policy):
    annotations = {**policy["metadata"].get("annotations", {}), "dataplane-agent/mode": "audit"}
    return {**policy, "metadata": {**policy["metadata"], "annotations": annotations}}


def denials(node):
    lines = node.dpctl("flows", "--denied", "--last=10000", "-o", "json").stdout.splitlines()
    return list(map(json.loads, lines))
