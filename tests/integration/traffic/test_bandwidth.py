"""Bandwidth limits, which the runtime asks for through the CNI capability `bandwidth`."""

import json
import socket
import struct
from contextlib import ExitStack, contextmanager

import pytest

from control.lab.traffic import ask, eventually
from tests.harness.world import PORT

RATE = 2_000_000  # bits a second: far below what any machine forwards
SINK_PORT = 5201
DATAGRAM = 1200
COUNT = 60  # they fit the limit's queue, and the receiver's buffer

_UDP_SEGMENT, _SO_TIMESTAMPNS, _SO_RCVBUFFORCE = 103, 35, 33
_TIMESPEC = struct.Struct("qq")


@contextmanager
def limited_pod(world, direction):
    limit = {f"{direction}Rate": RATE, f"{direction}Burst": 2**32 - 1}
    pod = world.pod(world.n1, capabilities={"bandwidth": limit})
    try:
        yield pod
    finally:
        world.remove_pod(pod)


def delivered_rate(stack, sender, receiver, address, port):
    """Send super-packets all at once, and return the bits a second of payload that arrive.

    The queue feeds the link from then on and the kernel stamps the arrivals, so it does not matter when
    this process gets to run.
    """
    family = 6 if ":" in address else 4
    sink = stack.enter_context(receiver.socket(family, socket.SOCK_DGRAM))
    sink.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)
    sink.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 1 << 20)
    sink.bind(("", SINK_PORT))
    sink.settimeout(10)
    source = stack.enter_context(sender.socket(family, socket.SOCK_DGRAM))
    source.setsockopt(socket.IPPROTO_UDP, _UDP_SEGMENT, DATAGRAM)
    for _ in range(2):
        source.sendto(bytes(DATAGRAM * COUNT // 2), (address, port))
    stamps = []
    for _ in range(COUNT):
        data, ((_, _, stamp),), _, _ = sink.recvmsg(1 << 16, socket.CMSG_SPACE(_TIMESPEC.size))
        assert len(data) == DATAGRAM
        seconds, nanoseconds = _TIMESPEC.unpack(stamp)
        stamps.append(seconds + nanoseconds / 1e9)
    sustained = stamps[COUNT // 4 :]  # the bucket's burst passes at once
    return (len(sustained) - 1) * DATAGRAM * 8 / max(sustained[-1] - sustained[0], 1e-9)


def check_rate(sender, receiver, address, port):
    rates = []
    for _ in range(3):  # a paused virtual machine spoils one measurement; a wrong limit spoils all
        with ExitStack() as stack:
            rates.append(delivered_rate(stack, sender, receiver, address, port))
        if rates[-1] == pytest.approx(RATE, rel=0.15):
            return
    pytest.fail(f"from {sender} to {address}, {rates} bit/s arrived")


def test_the_limit_on_ingress_holds_on_every_path(world):
    with limited_pod(world, "ingress") as pod:
        service = world.service(pod, target_ports=[SINK_PORT])
        check_rate(world.client, pod, pod.address(4), SINK_PORT)
        check_rate(world.remote, pod, service.ips[6], 80)
        check_rate(world.outside, pod, world.n1.address(4), service.node_port)
        check_rate(world.n1, pod, pod.address(6), SINK_PORT)


def test_the_limit_on_egress_holds(world):
    with limited_pod(world, "egress") as pod:
        check_rate(pod, world.remote, world.remote.address(6), SINK_PORT)
        check_rate(pod, world.outside, world.internet[4], SINK_PORT)


def bucket_of(pod):
    link = pod.cni_result["interfaces"][0]["name"]
    (root,) = json.loads(pod.node.run("tc", "-json", "-stats", "qdisc", "show", "dev", link, "root"))
    return link, root


def test_replies_pass_the_limit_too_and_a_removed_limit_comes_back(world):
    with limited_pod(world, "ingress") as pod:
        link, _ = bucket_of(pod)
        world.n1.run("tc", "qdisc", "del", "dev", link, "root")
        eventually(lambda: bucket_of(pod)[1]["kind"] == "tbf")
        payload = bytes(30_000)
        for address in (world.neighbour.address(6), world.remote.address(4), world.internet[4]):
            before = bucket_of(pod)[1]["bytes"]
            assert ask(pod, address, PORT, payload=payload, timeout=10).payload == payload
            assert bucket_of(pod)[1]["bytes"] - before > len(payload)
