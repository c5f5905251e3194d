"""A CoreDNS outside a lab's cluster, as its cluster's DNS, and lookups as a pod's resolver makes them."""

import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import dns.message
import dns.query

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import Host
from control.lab.objects import Manifest
from tests.harness.lab.coredns import CLUSTER_DNS, PORT, coredns

TARGET_PORT = 5353  # as on OpenShift
_COREFILE = ".:53 .:5353 {\n bufsize 4096\n file zone test\n}"
_HEAD = "$TTL 3600", "@ SOA ns admin 1 7200 1800 86400 20", "@ NS ns"


def address_records(name: str, addresses: Iterable[str], ttl: int | str = "") -> list[str]:
    return [f"{name} {ttl} {'AAAA' if ':' in each else 'A'} {each}" for each in addresses]


@contextmanager
def name_server(lab: Lab, records: Iterable[str]) -> Iterator[Manifest]:
    """Serve these records of the zone `test`. Yields the server's Service."""
    served = objects.tcp_and_udp(PORT)
    ports = [each | {"port": TARGET_PORT} for each in served]
    service = objects.service("kube-dns", list(CLUSTER_DNS.values()), served, namespace="kube-system")
    slices = [
        objects.endpoint_slice(
            "kube-dns", family, [lab.outside.address(family)], ports, namespace="kube-system"
        )
        for family in lab.families
    ]
    with coredns(lab, lab.outside, _COREFILE, {"zone": "\n".join([*_HEAD, *records, ""])}):
        lab.apply(service, *slices)
        try:
            yield service
        finally:
            lab.delete(service, *slices)


def look_up(
    pod: Host, name: str, family: int, *, server: str = "", tcp: bool = False, **options: Any
) -> list[str]:
    """The name's addresses of one family."""
    server = server or CLUSTER_DNS[family]
    query = dns.message.make_query(name, "A" if family == 4 else "AAAA", **options)
    with pod.socket(6 if ":" in server else 4, socket.SOCK_STREAM if tcp else socket.SOCK_DGRAM) as end:
        end.settimeout(10)
        end.connect((server, PORT))
        end.setblocking(False)
        exchange: Any = dns.query.tcp if tcp else dns.query.udp
        reply = exchange(query, server, 10, sock=end)
    return [record.address for record in reply.resolve_chaining().answer or ()]
