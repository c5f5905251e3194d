"""Faults in which a pod or a Service takes what belongs to others. No allowed traffic may suffer."""

import socket
import time
from contextlib import ExitStack, suppress

from control.lab import objects
from control.lab.traffic import Connection, EchoServer, eventually
from tests.harness.agents import status
from tests.harness.faults.churn import persistently
from tests.harness.faults.cluster import MAX_FLOWS, PATIENCE, PORT, cluster_ips, service, slices
from tests.harness.probes import outcome

_PORT = 7070
_TCP_REPAIR = 19  # such a socket closes without a word


def hoard_connections(storm, chance):
    """Let a pod open all the connections that it can, on the node whose flow table is small."""
    lab, (site,) = storm.cluster.lab, [site for site in storm.cluster.sites if site.backend == "ebpf"]
    family = chance.choice((4, 6))

    def is_refused_more():
        with suppress(TimeoutError):
            for _ in range(MAX_FLOWS):
                with Connection(site.server, lab.internet[family], _PORT, timeout=0.3) as connection:
                    connection.socket.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
        return any(f"{site.server.address(family)} holds" in line for line in status(site.node)["problems"])

    with lab.outside.socket(family, socket.SOCK_STREAM) as listener:  # closing it resets them all
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(("", _PORT))
        listener.listen(MAX_FLOWS)
        eventually(is_refused_more, PATIENCE)
        storm.allowed.wait_for_all()


def claim_open_connections(storm, chance):
    """A Service without endpoints takes addresses to which connections are open."""
    lab, sites = storm.cluster.lab, storm.cluster.sites
    server = chance.choice(sites).node
    addresses = [*lab.internet.values(), *server.addresses.values()]
    clients = [client for site in sites for client in (site.node, site.client)]
    claim = service("claim", 61, objects.tcp_and_udp(_PORT), externalIPs=addresses)
    with ExitStack() as stack:
        for host in (lab.outside, server):
            stack.enter_context(EchoServer(host, _PORT))
        held = [
            stack.enter_context(Connection(client, address, _PORT, timeout=PATIENCE))
            for client in clients
            for address in addresses
        ]
        before = [each.ask() for each in held]
        persistently(lab.apply, claim)
        stack.callback(_wait_for, "outside", sites, addresses[0])
        stack.callback(persistently, lab.delete, claim)
        _wait_for("refused", sites, addresses[0])
        assert [each.ask() for each in held] == before


def claim_an_older_services_address(storm, chance):
    """Let a newer Service, whose name sorts first, claim an older one's external IPs. It must fail."""
    lab, sites = storm.cluster.lab, storm.cluster.sites
    server, addresses = chance.choice(sites).server, ["198.51.100.250", "2001:db8:e::250"]
    older = (service("older", 62, [PORT], externalIPs=addresses), *slices("older", [server]))
    newer = service("newer", 63, [PORT], externalIPs=addresses)
    with ExitStack() as stack:
        stack.callback(persistently, lab.delete, *older, newer)
        persistently(lab.apply, *older)
        time.sleep(1)  # a timestamp has whole seconds
        persistently(lab.apply, newer)
        for address in cluster_ips(63).values():
            _wait_for("refused", sites, address)
        for address in addresses:
            _wait_for(server.name, sites, address, PORT)


def _wait_for(answer, sites, address, port=_PORT):
    eventually(lambda: all(outcome(site.client, address, port) == answer for site in sites), PATIENCE)
