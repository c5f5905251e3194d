"""A small shop with live traffic, a denial and a fault, for `dpctl lab ui` to show."""

import itertools
import socket
import threading
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

import dns.exception
import dns.message
import dns.query
import dns.rdatatype
import dns.rrset

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import Host
from control.lab.node import Node
from control.lab.pod import Pod
from control.lab.traffic import EchoServer, ask, eventually

BANK, _BANK_PORT = "api.bank.example", 443
_NODE_PORT = 30880
_DNS_PORT = 53


class _Part(NamedTuple):
    """A workload, and the Service of the same name before it."""

    namespace: str
    name: str
    port: int
    replicas: int = 1
    kind: str = "Deployment"


_PARTS = (
    _Part("shop", "frontend", 8000, replicas=2),
    _Part("shop", "cart", 7070),
    _Part("shop", "catalog", 3550, replicas=2),
    _Part("shop", "checkout", 5050),
    _Part("shop", "redis", 6379, kind="StatefulSet"),
    _Part("shop", "db", 5432, kind="StatefulSet"),
    _Part("shop", "mail", 25, replicas=0),
    _Part("billing", "payments", 9000),
    _Part("kube-system", "kube-dns", _DNS_PORT),
)
_CLUSTER_IPS = {part.name: f"10.96.1.{number}" for number, part in enumerate(_PARTS, 1)}
_PORTS = {part.name: part.port for part in _PARTS}
# Who calls whom, and the seconds between calls. Policy keeps the frontend from the database.
_CALLS = (
    ("frontend", "catalog", 0.3),
    ("frontend", "cart", 0.5),
    ("frontend", "checkout", 1.5),
    ("frontend", "db", 2.0),
    ("cart", "redis", 0.5),
    ("catalog", "db", 0.4),
    ("checkout", "cart", 1.5),
    ("checkout", "payments", 1.5),
    ("checkout", "mail", 3.0),
    ("payments", BANK, 1.5),
    ("outside", "frontend", 0.3),
)
_ONLY_THE_CATALOG = objects.network_policy(
    "db-for-catalog",
    {"app": "db"},
    namespace="shop",
    ingress=[{"from": [{"podSelector": {"matchLabels": {"app": "catalog"}}}]}],
)


class Shop(ExitStack):
    """The shop's pods and servers, which `deploy` adds to a lab. The servers end with its `with` block."""

    def __init__(self, lab: Lab) -> None:
        super().__init__()
        self._lab = lab
        self.pods: dict[str, list[Pod]] = {}

    def deploy(self) -> None:
        nodes = itertools.cycle(self._lab.nodes)
        self._lab.apply(_ONLY_THE_CATALOG)
        for part in _PARTS:
            self.pods[part.name] = [
                self._add_pod(part, number, next(nodes)) for number in range(part.replicas)
            ]
            self._lab.apply(_service_of(part))
            for pod in self.pods[part.name]:
                self.enter_context(
                    self._name_server(pod) if part.port == _DNS_PORT else EchoServer(pod, part.port)
                )
        self.enter_context(EchoServer(self._lab.outside, _BANK_PORT))
        eventually(lambda: all(map(_has_last_service, self._lab.nodes)))

    @contextmanager
    def traffic(self) -> Iterator[None]:
        """Have every client call its servers during the block."""
        stopping = threading.Event()
        threads = [
            threading.Thread(target=self._keep_calling, args=(*call, stopping), daemon=True)
            for call in _CALLS
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stopping.set()
            for thread in threads:
                thread.join()

    def _add_pod(self, part: _Part, number: int, node: Node) -> Pod:
        labels, controller, name = {"app": part.name}, f"{part.kind}/{part.name}", f"{part.name}-{number}"
        if part.kind == "Deployment":
            digest = labels["pod-template-hash"] = f"{zlib.crc32(part.name.encode()):08x}"[:5]
            controller, name = f"ReplicaSet/{part.name}-{digest}", f"{part.name}-{digest}-{number}"
        return self._lab.add_pod(node, name, part.namespace, labels, controller=controller)

    def _keep_calling(self, client: str, server: str, pause: float, stopping: threading.Event) -> None:
        hosts: list[Host] = [*self.pods.get(client, [self._lab.outside])]
        for host in itertools.cycle(hosts):
            with suppress(OSError, dns.exception.DNSException):  # some calls are meant to fail
                ask(host, *self._address_of(server, host), payload=bytes(400), timeout=0.5)
            if stopping.wait(pause):
                return

    def _address_of(self, server: str, client: Host) -> tuple[str, int]:
        if client is self._lab.outside:
            return self._lab.nodes[0].address(4), _NODE_PORT
        if server != BANK:
            return _CLUSTER_IPS[server], _PORTS[server]
        with client.entered():
            reply = dns.query.udp(dns.message.make_query(BANK, "A"), _CLUSTER_IPS["kube-dns"], timeout=1)
        return reply.answer[0][0].address, _BANK_PORT

    @contextmanager
    def _name_server(self, pod: Pod) -> Iterator[None]:
        """A DNS server that gives the lab's outside address for every name."""

        def answer(server: socket.socket) -> None:
            while (received := server.recvfrom(512))[1]:  # until it is shut down
                with suppress(OSError, dns.exception.DNSException, IndexError):
                    reply = dns.message.make_response(dns.message.from_wire(received[0]))
                    if reply.question[0].rdtype == dns.rdatatype.A:
                        reply.answer.append(
                            dns.rrset.from_text(reply.question[0].name, 30, "IN", "A", self._lab.internet[4])
                        )
                    server.sendto(reply.to_wire(), received[1])

        with pod.socket(4, socket.SOCK_DGRAM) as server:
            server.bind(("", _DNS_PORT))
            (thread := threading.Thread(target=answer, args=(server,), daemon=True)).start()
            yield
            with suppress(OSError):  # it wakes the thread, although it reports that nothing is connected
                server.shutdown(socket.SHUT_RDWR)
            thread.join()


def _service_of(part: _Part) -> objects.Manifest:
    port: objects.Manifest = {"port": part.port, "protocol": "UDP" if part.port == _DNS_PORT else "TCP"}
    is_public = part.name == "frontend"
    return objects.service(
        part.name,
        [_CLUSTER_IPS[part.name]],
        [port | {"nodePort": _NODE_PORT} if is_public else port],
        namespace=part.namespace,
        type="NodePort" if is_public else "ClusterIP",
        selector={"app": part.name},
    )


def _has_last_service(node: Node) -> bool:
    return any(each["name"] == _PARTS[-1].name and each["backends"] for each in node.dpctl_json("services"))
