"""Packets per CPU-second that a node forwards from a NodePort to a backend on another node.

A few packets of established UDP flows circle between the node and reflector.c on the far end of its
link. That keeps one core fully busy, so packets a second are packets per CPU-second. The figure
includes the reflector and both crossings of the veth, and neither a client nor a server.
"""

import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

from pyroute2 import IPRoute

from bench.contenders import BASELINE, agents
from bench.methods import SLICE_SECONDS, interleave, pinned_to
from bench.paths import publish_service
from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab import xdp as lab_xdp
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.topology import UPLINK
from control.lab.traffic import Connection, EchoServer, ask, eventually
from dataplane.ebpf import syscall
from dataplane.ebpf.hooks import xdp
from dataplane.ebpf.load import bpffs
from dataplane.ebpf.load.compilation import compile_and_pin
from dataplane.ebpf.load.loader import open_program
from tests.harness.lab import incumbent
from tests.harness.lab.crowd import PORT

CONTENDERS: dict[str, Callable[[], AbstractContextManager[Lab]]] = {
    BASELINE: incumbent.cluster,
    "agent-xdp": agents("--backend=ebpf", "--xdp=on"),
    "agent-tc": agents("--backend=ebpf"),
    "fallback": agents("--backend=netlink"),
}

_NODE_PORT = 30052
_CLIENT_PORTS = range(20000, 20064)  # a flow and a packet each: one round of the driver's polling
_PAYLOAD = struct.Struct("!HH14x")
_MAGIC = 0xD9A7
_BUDGET = 20_000_000
_LOOP, _COUNTS = struct.Struct("=Q64s"), struct.Struct("=QQ")
_DRAIN_SECONDS = 0.005
_ONLY_KEY = bytes(4)
_EVERY_PROTOCOL = 3


class _Loop:
    """The reflector on the first node's switch port."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self._node, self._switch = lab, lab.nodes[0], lab.topology.switch
        pins = lab.topology.directory / "reflector"
        bpffs.prepare(pins)
        constants = {"BACKEND_PORT": PORT, "MAGIC": _MAGIC, "PAYLOAD_SIZE": _PAYLOAD.size}
        compile_and_pin(Path(__file__).with_name("reflector.c").read_text(), constants, pins, pins)
        self._state, self._counters = syscall.open_pin(pins / "loop"), syscall.open_pin(pins / "counts")
        lab_xdp.prepare(lab, self._node)
        self._node.run("ethtool", "-K", UPLINK, "gro", "on")  # so that it takes the reflector's frames
        # A real NIC would have verified the checksum.
        self._node.set_sysctls({"netfilter/nf_conntrack_checksum": "0"})
        with self._switch.entered(), IPRoute() as iproute:
            port = socket.if_nametoindex(self._node.name)
            xdp.set_program(iproute, port, open_program(pins, "reflect").descriptor)

    def open_flows(self, family: int) -> bytes:
        """Real exchanges establish the flows. Returns the headers of a client's packet."""
        outside, door = self._lab.outside, (self._node.address(family), _NODE_PORT)
        eventually(lambda: ask(outside, *door, "udp", timeout=0.5), 60)
        for port in _CLIENT_PORTS:
            with Connection(outside, *door, "udp", source_port=port) as flow:
                flow.ask()
        with self._tap() as tap, Connection(outside, *door, "udp", source_port=_CLIENT_PORTS[0]) as flow:
            payload = _payload(_CLIENT_PORTS[0])
            flow.socket.send(payload)
            while not (frame := tap.recv(2048)).endswith(payload):
                pass
        return frame.removesuffix(payload)

    def sample(self, headers: bytes, idle_core: int) -> float:
        syscall.update(self._counters, _ONLY_KEY, _COUNTS.pack(0, 0))
        syscall.update(self._state, _ONLY_KEY, _LOOP.pack(_BUDGET, headers))
        with self._tap(listening=False) as wire:
            for port in _CLIENT_PORTS:
                wire.send(headers[:-8] + port.to_bytes(2, "big") + headers[-6:] + _payload(port))
        with pinned_to(idle_core):
            before, started = self._counts()[0], time.perf_counter()
            time.sleep(SLICE_SECONDS)
            rate = (self._counts()[0] - before) / (time.perf_counter() - started)
            syscall.update(self._state, _ONLY_KEY, _LOOP.pack(0, headers))
            time.sleep(_DRAIN_SECONDS)
            eventually(lambda: self._counts()[1] == len(_CLIENT_PORTS), 2)  # or the node has lost some
        return rate

    @contextmanager
    def _tap(self, *, listening: bool = True) -> Iterator[socket.socket]:
        with self._switch.entered(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as tap:
            tap.settimeout(5)
            tap.bind((self._node.name, _EVERY_PROTOCOL if listening else 0))
            yield tap

    def _counts(self) -> tuple[int, ...]:
        """Reflected and drained packets."""
        return _COUNTS.unpack(syscall.lookup(self._counters, _ONLY_KEY, _COUNTS.size) or b"")


def _payload(port: int) -> bytes:
    return _PAYLOAD.pack(port ^ 0xFFFF, _MAGIC)


def run_suite(plan: Selection) -> list[Result]:
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        raise LabError("the node-port suite needs two cores: choose --suite pods")
    results = []
    with ExitStack() as stack:
        loops = {}
        for name, cluster in CONTENDERS.items():
            print(f"Starting {name}", file=sys.stderr)
            lab = stack.enter_context(cluster())
            server = lab.add_pod(lab.nodes[1], "server")
            stack.enter_context(EchoServer(server, PORT))
            publish_service(lab, server, _NODE_PORT)
            loops[name] = _Loop(lab)
        for family in plan.families:
            samplers = {
                name: partial(loop.sample, loop.open_flows(family), min(cores))
                for name, loop in loops.items()
            }
            scores = scores_of(interleave(samplers, plan.rounds))
            results.append(
                Result("node-port", "cpu", "forwarded packets per CPU-second", "small-udp", family, scores)
            )
    return results
