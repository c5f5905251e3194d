"""Two pods of one node that want the same thing: an answer, or a source port."""

import socket
import time
from contextlib import ExitStack
from itertools import product

import dns.message
import dns.rrset

from control.lab import objects
from control.lab.traffic import Connection, eventually
from dataplane.nftables.ruleset.names import CLOSED_SECONDS
from tests.harness.faults.churn import persistently
from tests.harness.faults.cluster import PATIENCE
from tests.harness.lab.coredns import CLUSTER_DNS, PORT

_QUERY = dns.message.make_query("whoami.test.", "TXT")
_CLOSING_PORT = 9000
_TRIES_ON_EBPF = 20


def ask_dns_in_turn(storm, chance):
    """Let pods ask for one name in turn. Each gets its own answer, and the cache must hand it no other."""
    lab, (cached, other) = storm.cluster.lab, storm.cluster.sites
    manifests = [objects.service("kube-dns", list(CLUSTER_DNS.values()), [PORT], namespace="kube-system")]
    for family in lab.families:
        endpoints = [objects.endpoint(other.client.address(family), other.node.name)]
        manifests.append(
            objects.endpoint_slice("kube-dns", family, endpoints, [PORT], namespace="kube-system")
        )
    with ExitStack() as stack:
        server = stack.enter_context(other.client.socket(6, socket.SOCK_DGRAM))
        server.bind(("::", PORT))
        server.settimeout(0.2)
        stack.callback(persistently, lab.delete, *manifests)
        persistently(lab.apply, *manifests)
        for family, pod in product(lab.families, chance.sample([cached.client, cached.server], 2)):
            told = set()
            eventually(lambda: _is_a_hit(pod, family, server, told), PATIENCE)  # noqa: B023
            assert told == {pod.address(family)}


def _is_a_hit(pod, family, server, told):
    """Ask once, add the answer to `told`, and return whether it came from the cache."""
    with Connection(pod, CLUSTER_DNS[family], PORT, "udp", timeout=0.2) as asker:
        asker.socket.send(_QUERY.to_wire())
        try:
            _, client = server.recvfrom(512)
        except TimeoutError:
            client = None
        else:
            reply = dns.message.make_response(_QUERY)
            reply.answer.append(
                dns.rrset.from_text("whoami.test.", 30, "IN", "TXT", client[0].removeprefix("::ffff:"))
            )
            server.sendto(reply.to_wire(), client)
        told.add(dns.message.from_wire(asker.socket.recv(512)).answer[0][0].strings[0].decode())
    return client is None


def redial_a_server_that_closed_first(storm, site, chance):
    """Let two pods dial one server in turn. The second must not get the port that is in TIME_WAIT there.

    On eBPF the port is held only until a new flow needs its slot, which after a flood happens to about one
    port in three. So it may take several tries, and each of their connections must work.
    """
    lab, tries = storm.cluster.lab, _TRIES_ON_EBPF if site.backend == "ebpf" else 1
    ports = chance.sample(range(61_000, 65_000), tries)  # above the pods' ephemeral ones
    family = chance.choice(lab.families)
    with lab.outside.socket(family, socket.SOCK_STREAM) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((lab.internet[family], _CLOSING_PORT + site.node.number))
        listener.listen()

        def port_seen_of(pod, port):
            with pod.socket(family, socket.SOCK_STREAM) as client:
                client.settimeout(PATIENCE)
                client.bind(("", port))
                client.connect(listener.getsockname())
                accepted, (_, seen, *_) = listener.accept()
                accepted.close()
                assert client.recv(1) == b""
            return seen

        def is_held(port):
            first = port_seen_of(site.client, port)
            time.sleep(CLOSED_SECONDS + 0.1)
            return port_seen_of(site.server, port) != first

        assert any(map(is_held, ports))
