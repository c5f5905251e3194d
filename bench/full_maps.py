"""A cluster whose maps are well filled: 50,000 Services, and 100,000 open connections to them."""

import json
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address
from itertools import cycle, takewhile
from typing import NamedTuple

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import Node
from control.lab.pod import Pod
from control.lab.traffic import eventually

SERVICES = 50_000
FLOWS = 100_000

_FIRST_ADDRESSES = {4: ip_address("10.97.0.1"), 6: ip_address("fd00:10:97::1")}
_TARGET_PORTS = range(6000, 6016)  # one pair of pods has too few source ports for a single one
_TCP_REPAIR = 19  # a socket in this mode closes without a word, so its flow stays established
_PROGRAMMING_TIMEOUT = 300


class _Service(NamedTuple):
    name: str
    family: int
    address: str
    port: int


@contextmanager
def cluster() -> Iterator[Lab]:
    """Build the cluster. Its connections cross from the first node to the second, so both hold them all."""
    services = [_service(number) for number in range(SERVICES)]
    with Lab(2, agent_args=["--backend=ebpf"]) as lab:
        client, server = (lab.add_pod(node, f"crowd-{node.name}") for node in lab.nodes)
        _publish(lab, services, server)
        _connect(client, server, services)
        yield lab
        for node in lab.nodes:
            if (live := node.dpctl_json("status")["flows"]["live"]) < FLOWS:
                raise LabError(f"{node.name} has kept only {live} of {FLOWS} flows")


def _service(number: int) -> _Service:
    family = (4, 6)[number % 2]
    port = _TARGET_PORTS[number // 2 % len(_TARGET_PORTS)]
    return _Service(f"crowd-{number}", family, str(_FIRST_ADDRESSES[family] + number), port)


def _publish(lab: Lab, services: list[_Service], server: Pod) -> None:
    items = []
    for name, family, address, port in services:
        endpoint = objects.endpoint(server.address(family), server.node.name)
        ports = [{"protocol": "TCP", "port": port}]
        items.append(objects.service(name, [address], ports))
        items.append(objects.endpoint_slice(name, family, [endpoint], ports))
    draft = lab.manifests_dir / ".crowd.draft"
    draft.write_text(json.dumps({"kind": "List", "items": items}))
    draft.rename(draft.with_name("crowd.json"))
    eventually(lambda: all(map(_serves_all, lab.nodes)), _PROGRAMMING_TIMEOUT)


def _serves_all(node: Node) -> bool:
    return sum(bool(port["backends"]) for port in node.dpctl_json("services")) == SERVICES


def _connect(client: Pod, server: Pod, services: list[_Service]) -> None:
    with ExitStack() as stack:
        listeners = {}
        for family, port in {(service.family, service.port) for service in services}:
            listener = listeners[family, port] = stack.enter_context(
                server.socket(family, socket.SOCK_STREAM)
            )
            listener.bind((server.address(family), port))
            listener.listen()
        stack.enter_context(client.entered())
        # A socket's port is free again once it is closed, so two connections may turn out to be one flow.
        flows: set[tuple[str, int]] = set()
        for _, family, address, port in takewhile(lambda _: len(flows) < FLOWS, cycle(services)):
            with (
                socket.create_connection((address, port), timeout=10) as near,
                listeners[family, port].accept()[0] as far,
            ):
                flows.add((address, near.getsockname()[1]))
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
