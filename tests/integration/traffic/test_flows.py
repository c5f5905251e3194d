"""A connection's record is exact, and the same on every backend. These tests share one wait for it."""

import socket
from contextlib import suppress
from itertools import takewhile
from json import loads

import pytest
from scapy.layers.l2 import Ether

from control.dpctl.client import LocalAgent
from control.lab.traffic import Connection, eventually
from tests.harness.probes import outcome
from tests.harness.world import PORT, SERVICE_PORT

FAMILIES = (4, 6)
_ALL_FRAMES = 3


def records(node, query="flows", source=None, source_port=None):
    found = map(loads, takewhile(bool, LocalAgent(node.state_dir).lines(query)))
    return [
        r for r in found if r["source"]["ip"] == source and source_port in (None, r["source"].get("port"))
    ]


def pod_end(pod, family, port):
    return {
        "ip": pod.address(family),
        "port": port,
        "namespace": "default",
        "pod": pod.name,
        "workload": f"Pod/{pod.name}",
    }


def service_end(service, address, port=SERVICE_PORT):
    return {"ip": address, "port": port, "namespace": "default", "service": service.name}


def without(record, *fields):
    return {field: value for field, value in record.items() if field not in fields}


class RecordedTraffic:
    """Connections of a pod of their own, which is deleted before any record is read."""

    def __init__(self, world):
        self.world, self.pod = world, world.pod(world.n1)
        self.web, self.empty = world.service(world.remote), world.service()
        self.guarded = world.service(world.remote, loadBalancerSourceRanges=["198.18.0.0/24", "fd99::/64"])
        self.ports, self.answers, self.open = {}, {}, {}
        with self.pod.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
            tap.bind(("eth0", _ALL_FRAMES))
            for family in FAMILIES:
                self._connect(family)
            eventually(lambda: not self.pod.run("ss", "-Htn", "state", "connected", "exclude", "time-wait"))
            self.packets = list(_drain(tap))
        world.remove_pod(self.pod)

    def _connect(self, family):
        world = self.world
        for name, address, port, protocol in (
            ("service", self.web.ips[family], SERVICE_PORT, "tcp"),
            ("datagrams", self.web.ips[family], SERVICE_PORT, "udp"),
            ("pod", world.remote.address(family), PORT, "tcp"),
            ("internet", world.internet[family], PORT, "tcp"),
        ):
            with Connection(self.pod, address, port, protocol, 10_000 + len(self.ports)) as connection:
                self.ports[name, family] = connection.source_port
                for size in (1, 100, 1000):
                    self.answers[name, family] = connection.ask(bytes(size))
        self.pod.run("ping", "-c1", world.remote.address(family))
        assert outcome(self.pod, world.remote.address(family), 9) == "refused"
        assert outcome(self.pod, self.empty.ips[family], SERVICE_PORT) == "refused"
        assert (
            outcome(world.outside, self.guarded.balancer_ips[family], SERVICE_PORT, timeout=0.05) == "dropped"
        )
        self.open[family] = records(world.n1, "active-flows", self.pod.address(family))

    def record(self, name, family, node=None):
        ends = (self.pod.address(family), self.ports[name, family])
        (found,) = eventually(lambda: records(node or self.world.n1, "flows", *ends))
        assert found["start"] <= found["end"]
        # Only eBPF sees the single segments.
        on_ebpf = self.world.backends[(node or self.world.n1).number - 1] == "ebpf"
        assert ("handshakeSeconds" in found) == ("retransmits" in found) == (on_ebpf and name != "datagrams")
        assert 0 < found.get("handshakeSeconds", 1) < 10
        return without(found, "start", "end", "handshakeSeconds", "retransmits")

    def record_to(self, source, address, port):
        def matching():
            found = records(self.world.n1, "flows", source)
            return [
                r for r in found if (r["destination"]["ip"], r["destination"].get("port")) == (address, port)
            ]

        (found,) = eventually(matching)
        return found

    def captured(self, name, family):
        sums = {}
        for side, field in (("sent", "sport"), ("received", "dport")):
            sizes = [
                len(p) for p in self.packets if getattr(p.payload, field, None) == self.ports[name, family]
            ]
            sums[side] = {"packets": len(sizes), "bytes": sum(sizes)}
        return sums

    def forwarded(self, name, family, **fields):
        return {
            "node": "n1",
            "direction": "egress",
            "protocol": "TCP",
            "verdict": "forwarded",
            "endReason": "closed",
            "answered": True,
            "source": pod_end(self.pod, family, self.ports[name, family]),
            **self.captured(name, family),
            **fields,
        }


def _drain(tap):
    with suppress(BlockingIOError):
        while True:
            yield Ether(tap.recv(1 << 16, socket.MSG_DONTWAIT)).payload


@pytest.fixture(scope="module")
def recorded(running_world):
    yield RecordedTraffic(running_world)
    running_world.withdraw_services()


def test_a_connection_to_a_service(recorded, family):
    assert recorded.record("service", family) == recorded.forwarded(
        "service",
        family,
        destination=service_end(recorded.web, recorded.web.ips[family]),
        backend=pod_end(recorded.world.remote, family, PORT),
    )


def test_both_nodes_tell_of_a_connection_between_pods(recorded, family):
    wanted = recorded.forwarded("pod", family, destination=pod_end(recorded.world.remote, family, PORT))
    assert recorded.record("pod", family) == wanted
    assert recorded.record("pod", family, recorded.world.n2) == wanted | {
        "node": "n2",
        "direction": "ingress",
    }


def test_masquerade_is_told_as_the_server_saw_it(recorded, family):
    answer = recorded.answers["internet", family]
    assert recorded.record("internet", family) == recorded.forwarded(
        "internet",
        family,
        destination={"ip": recorded.world.internet[family], "port": PORT},
        translatedSource={"ip": recorded.world.n1.address(family), "port": answer.source_port},
    )


def test_datagrams_are_active_until_their_pod_is_removed(recorded, family):
    wanted = recorded.forwarded(
        "datagrams",
        family,
        protocol="UDP",
        endReason="pod_removed",
        destination=service_end(recorded.web, recorded.web.ips[family]),
        backend=pod_end(recorded.world.remote, family, PORT),
    )
    (active,) = (found for found in recorded.open[family] if found["protocol"] == "UDP")
    assert without(active, "start") == without(wanted, "endReason")
    assert recorded.record("datagrams", family) == wanted


def test_a_ping_has_no_ports(recorded, family):
    found = recorded.record_to(recorded.pod.address(family), recorded.world.remote.address(family), None)
    assert found["protocol"] == {4: "ICMP", 6: "ICMPv6"}[family]
    assert found["sent"] == found["received"] == {"packets": 1, "bytes": {4: 84, 6: 104}[family]}
    assert "port" not in found["source"]


def test_a_closed_port_is_a_reset(recorded, family):
    found = recorded.record_to(recorded.pod.address(family), recorded.world.remote.address(family), 9)
    assert (found["verdict"], found["endReason"], found["sent"]["packets"]) == ("forwarded", "reset", 1)
    assert (found["answered"], found["refused"]) == (True, True)


def test_a_service_without_endpoints_rejects(recorded, family):
    found = recorded.record_to(recorded.pod.address(family), recorded.empty.ips[family], SERVICE_PORT)
    assert (found["verdict"], found["dropReason"], found["direction"]) == (
        "rejected",
        "no_endpoint",
        "egress",
    )
    assert found["destination"] == service_end(recorded.empty, recorded.empty.ips[family])
    assert (found["source"]["pod"], found["sent"]["packets"]) == (recorded.pod.name, 1)


def test_a_source_range_drops(recorded, family):
    address = recorded.guarded.balancer_ips[family]
    found = recorded.record_to(recorded.world.outside.address(family), address, SERVICE_PORT)
    assert (found["verdict"], found["dropReason"], found["direction"]) == (
        "dropped",
        "source_range",
        "ingress",
    )
    assert found["destination"] == service_end(recorded.guarded, address)
