"""What a connection's record costs the agent, from the flow table to a file."""

import socket
import struct
import sys
import tempfile
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import cycle, islice, product, takewhile
from pathlib import Path
from typing import NamedTuple

import msgspec

from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import Host, LabError
from control.lab.node import Node
from control.lab.traffic import eventually
from dataplane.addresses import parse_address

_CLUSTER_IPS = {4: "10.96.0.53", 6: "fd00:10:96::53"}
_PORTS = range(6000, 6032)  # so many that few connections find their addresses and ports in use
_SOURCE_PORTS = range(20_000, 30_000)
_SYN = struct.Struct("!HH8xH2xH2x")  # ports, flags and checksum
_SYN_FLAGS = 0x5002  # with the header's length
# Conntrack makes a connection so costly that one core cannot open this many, and two cannot log more.
_OFFERED_PER_SECOND = {"ebpf": 60_000, "netlink": 50_000}
_SENDERS, _BURST = 2, 200
_WARM_UP_SECONDS, _MEASURED_SECONDS = 4, 7  # the first records come after 2 to 4 s


class _Second(NamedTuple):
    connections: int
    wall_seconds: float
    agent_seconds: float


class _Line(msgspec.Struct):
    destination: dict[str, str | int] = {}
    lost: dict[str, int] = {}


def run_suite(plan: Selection) -> list[Result]:
    by_wall, by_cpu = [], []
    for backend, family in product(_OFFERED_PER_SECOND, plan.families):
        with tempfile.TemporaryDirectory() as folder:
            runs = {
                "logged": _run(backend, family, Path(folder) / "flows.log"),
                "unread": _run(backend, family, None),
            }
        offered = {name: [s.connections / s.wall_seconds for s in run] for name, run in runs.items()}
        costs = {name: [s.connections / s.agent_seconds for s in run] for name, run in runs.items()}
        by_wall.append(_result("wall", "connections per second", backend, family, offered))
        by_cpu.append(_result("cpu", "connections per CPU-second of the agent", backend, family, costs))
    return by_wall + by_cpu


def _result(method: str, unit: str, backend: str, family: int, rates: dict[str, list[float]]) -> Result:
    unit += f", in {_MEASURED_SECONDS} rounds of 1 s"
    return Result("flow-log", method, unit, f"connect-reset on {backend}", family, scores_of(rates))


def _run(backend: str, family: int, log: Path | None) -> list[_Second]:
    """A pod dials a Service whose backend resets each connection: the cheapest way to make real ones."""
    print(f"Measuring IPv{family} on {backend} {'with' if log else 'without'} a flow log", file=sys.stderr)
    flags = [f"--backend={backend}", "--max-flows=400000"]
    if log:
        flags += [f"--flow-log={log}", "--flow-log-max-size=1Gi"]
    with Lab(1, agent_args=flags) as lab:
        (node,) = lab.nodes
        client, server = lab.add_pod(node, "client"), lab.add_pod(node, "server")
        ports = [{"name": f"port-{port}", "port": port} for port in _PORTS]
        lab.apply(
            objects.service("server", [_CLUSTER_IPS[family]], ports),
            objects.endpoint_slice("server", family, [server.address(family)], ports),
        )
        eventually(lambda: sum(bool(s["backends"]) for s in node.dpctl_json("services")) == len(_PORTS))
        assert node.agent
        with closing(_load(client, family, _OFFERED_PER_SECOND[backend], node.agent.pid)) as load:
            seconds = list(islice(load, _WARM_UP_SECONDS + _MEASURED_SECONDS))
        made = sum(second.connections for second in seconds)
        if log:
            _verify(log, made)
        _verify_map(node, made, must_be_exact=backend == "ebpf")
    return seconds[_WARM_UP_SECONDS:]


def _load(client: Host, family: int, rate: int, agent_pid: int) -> Generator[_Second, None, None]:
    """Through raw sockets, since `connect` costs more than two cores can pay at this rate."""
    service = _CLUSTER_IPS[family]
    syns = list(_syns(client.address(family), service))
    shares = [cycle(syns[first::_SENDERS]) for first in range(_SENDERS)]
    agent_clock = ~agent_pid << 3 | 2  # what clock_getcpuclockid(3) returns
    with ExitStack() as stack:
        raws = [
            stack.enter_context(client.socket(family, socket.SOCK_RAW, socket.IPPROTO_TCP)) for _ in shares
        ]
        for raw in raws:
            raw.connect((service, 0))
        senders = stack.enter_context(ThreadPoolExecutor(_SENDERS))
        while True:
            began, used = time.monotonic(), time.clock_gettime(agent_clock)
            made = sum(senders.map(partial(_send_for_a_second, rate / _SENDERS), raws, shares))
            yield _Second(made, time.monotonic() - began, time.clock_gettime(agent_clock) - used)


def _send_for_a_second(rate: float, raw: socket.socket, syns: Iterator[bytes]) -> int:
    began, made = time.monotonic(), 0
    while (elapsed := time.monotonic() - began) < 1:
        if (ahead := made / rate - elapsed) > 0:
            time.sleep(ahead)
        for syn in islice(syns, _BURST):
            raw.send(syn)
        made += _BURST
    return made


def _syns(source: str, destination: str) -> Iterator[bytes]:
    addresses = parse_address(source).packed + parse_address(destination).packed
    pseudo_header = int.from_bytes(addresses, "big") + socket.IPPROTO_TCP + _SYN.size
    for ports in product(_SOURCE_PORTS, _PORTS):
        # The remainder by 0xFFFF is the one's complement sum of the 16-bit words.
        checksum = -(pseudo_header + sum(ports) + _SYN_FLAGS) % 0xFFFF
        yield _SYN.pack(*ports, _SYN_FLAGS, checksum)


def _verify(log: Path, made: int) -> None:
    with suppress(AssertionError):
        eventually(lambda: sum(_count(log)) >= made, 30)
    logged, lost = _count(log)
    summary = f"of {made:,} connections, {logged:,} were logged and {lost:,} reported lost"
    if logged + lost != made:
        raise LabError(summary)
    print(summary.capitalize(), file=sys.stderr)


def _verify_map(node: Node, made: int, *, must_be_exact: bool) -> None:
    def counted() -> int:
        edges = node.dpctl_json("graph")["edges"]
        return sum(edge["connections"] for edge in edges if edge["destination"].get("service") == "server")

    with suppress(AssertionError):
        eventually(lambda: counted() >= made)
    summary = f"of {made:,} connections, the service map has {(found := counted()):,}"
    if must_be_exact and found != made:
        raise LabError(summary)
    print(summary.capitalize(), file=sys.stderr)


def _count(log: Path) -> tuple[int, int]:
    logged = lost = 0
    with log.open("rb") as lines:
        whole = takewhile(lambda line: line.endswith(b"\n"), lines)  # the agent still writes
        for line in map(msgspec.json.Decoder(_Line).decode, whole):
            logged += line.destination.get("service") == "server"
            lost += sum(line.lost.values())
    return logged, lost
