"""How long /metrics takes when each of 5,000 Services has carried traffic since the last scrape."""

import json
import socket
import time
from contextlib import closing
from http.client import HTTPConnection
from ipaddress import IPv4Address

from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import METRICS_ADDRESS, Node
from control.lab.traffic import eventually
from tests.harness.lab.crowd import PORT

_ADDRESSES = [str(IPv4Address("10.96.1.0") + number) for number in range(5000)]
_ROUNDS = 7
_ACCOUNTING_SECONDS = 2.5  # eBPF sums open flows once a second, and unanswered ones a second later


def run_suite(_plan: Selection) -> list[Result]:
    times = {backend: _run(backend) for backend in ("ebpf", "netlink")}
    return [
        Result("scrape", "wall", f"milliseconds, in {_ROUNDS} rounds", "5,000 Services", 4, scores_of(times))
    ]


def _run(backend: str) -> list[float]:
    with Lab(1, agent_args=[f"--backend={backend}"]) as lab:
        (node,) = lab.nodes
        client, server = lab.add_pod(node, "client"), lab.add_pod(node, "server")
        ports, items = [{"protocol": "UDP", "port": PORT}], []
        for number, address in enumerate(_ADDRESSES):
            items.append(objects.service(f"service-{number}", [address], ports))
            items.append(objects.endpoint_slice(f"service-{number}", 4, [server.address(4)], ports))
        (lab.manifests_dir / "services.json").write_text(json.dumps({"kind": "List", "items": items}))
        eventually(
            lambda: sum(bool(s["backends"]) for s in node.dpctl_json("services")) == len(_ADDRESSES), 60
        )
        times = []
        with server.socket(4, socket.SOCK_DGRAM) as sink, client.socket(4, socket.SOCK_DGRAM) as sender:
            sink.bind(("", PORT))
            for _ in range(_ROUNDS):
                for address in _ADDRESSES:
                    sender.sendto(b"?", (address, PORT))
                time.sleep(_ACCOUNTING_SECONDS)
                times.append(_time_scrape(node))
        return times


def _time_scrape(node: Node) -> float:
    with node.entered(), closing(HTTPConnection(*METRICS_ADDRESS, timeout=30)) as connection:
        began = time.monotonic()
        connection.request("GET", "/metrics")
        body = connection.getresponse().read()
        milliseconds = 1000 * (time.monotonic() - began)
    if b'service_name="(other)"' not in body:
        raise LabError("the Services' traffic has not filled the cap on series")
    return milliseconds
