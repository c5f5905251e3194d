"""What a rule with domain names costs new connections, against one with a CIDR."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from ipaddress import ip_address
from itertools import product

from bench.load import open_session
from bench.methods import measure
from bench.paths import Endpoints
from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab import objects
from control.lab.cluster import Lab
from control.lab.objects import Manifest
from control.lab.pod import Pod
from control.lab.traffic import Connection, EchoServer
from tests.harness.lab.name_server import TARGET_PORT, address_records, look_up, name_server

_BACKENDS = ("ebpf", "netlink")
_BASELINE, _BY_NAME = "cidr", "name"
_WARM_UP_SECONDS = 6  # a new netlink agent judges every packet until it has cleared old conntrack labels
_LEARNING_SECONDS, _PAUSE_SECONDS, _FIRST_CONNECTIONS, _PORT = 1, 0.2, 21, 8080
_NAMES = [f"host-{number}.test" for number in range(25)]


def run_suite(plan: Selection) -> list[Result]:
    results: list[Result] = []
    with Lab(len(_BACKENDS), agents=False) as lab:
        lab.apply(
            _policy(_BASELINE, {"networks": [f"{lab.internet[4]}/32", f"{lab.internet[6]}/128"]}),
            _policy(_BY_NAME, {"domainNames": _NAMES}),
        )
        fresh = [f"203.0.113.{100 + number}" for number in range(_FIRST_CONNECTIONS)]
        # Each rule has a server address of its own, since their sessions are open side by side.
        named = {family: str(ip_address(address) + 1) for family, address in lab.internet.items()}
        servers = {_BASELINE: lab.internet, _BY_NAME: named}
        lab.outside.ip(f"address add {each} dev lo" for each in (*fresh, *named.values()))
        records = [f"host-{number} A {each}" for number, each in enumerate(fresh)]
        records += address_records("host-24", named.values())
        with name_server(lab, records):
            for backend, node in zip(_BACKENDS, lab.nodes, strict=True):
                print(f"Measuring {backend}", file=sys.stderr)
                node.start_agent(f"--backend={backend}")
                pods = {
                    each: lab.add_pod(node, f"{each}-{backend}", labels={"rule": each})
                    for each in (_BASELINE, _BY_NAME)
                }
                time.sleep(_WARM_UP_SECONDS)
                for pod, family in product(pods.values(), lab.families):
                    look_up(pod, _NAMES[-1], family)
                time.sleep(_LEARNING_SECONDS)
                results += _traffic(plan, backend, lab, pods, servers)
                results.append(_first_connections(backend, lab, pods[_BY_NAME]))
                node.stop_agent()
    return results


def _policy(label: str, peer: Manifest) -> Manifest:
    everywhere = [{"networks": ["0.0.0.0/0", "::/0"]}]
    rules = [
        {
            "action": "Accept",
            "to": everywhere,
            "protocols": [{"udp": {"destinationPort": {"number": TARGET_PORT}}}],
        },
        {"action": "Accept", "to": [peer]},
        {"action": "Deny", "to": everywhere},
    ]
    subject = {"pods": {"namespaceSelector": {}, "podSelector": {"matchLabels": {"rule": label}}}}
    return objects.cluster_policy(label, "Admin", 1, subject=subject, egress=rules)


def _traffic(
    plan: Selection, backend: str, lab: Lab, pods: dict[str, Pod], servers: Mapping[str, Mapping[int, str]]
) -> Iterator[Result]:
    for method, workload, family in product(plan.methods, plan.workloads, plan.families):
        with ExitStack() as stack:
            sessions = {
                name: stack.enter_context(
                    open_session(
                        workload,
                        Endpoints(
                            family, pod, servers[name][family], lab.outside, pod.node, servers[name][family]
                        ),
                    )
                )
                for name, pod in pods.items()
            }
            scores = scores_of(measure(method, sessions, plan.rounds), _BASELINE)
        yield Result(f"domain names on {backend}", method.name, method.unit, workload.name, family, scores)


def _first_connections(backend: str, lab: Lab, pod: Pod) -> Result:
    times = []
    with EchoServer(lab.outside, _PORT):
        for name in _NAMES[:_FIRST_CONNECTIONS]:
            time.sleep(_PAUSE_SECONDS)
            (address,), began = look_up(pod, name, 4), time.monotonic()
            with Connection(pod, address, _PORT, timeout=5):
                times.append(1000 * (time.monotonic() - began))
    scores = scores_of({"median": times, "slowest": [max(times)] * 2})
    return Result(
        f"a first connection on {backend}",
        "wall",
        "milliseconds from the answer to the handshake",
        "connect",
        4,
        scores,
    )
