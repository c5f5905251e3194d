"""Conntrack entries and affinities: which end, and which are kept."""

import select
import socket
from ipaddress import ip_address, ip_network

import pytest

from control.lab.traffic import Connection, EchoServer
from dataplane.addresses import SOCKET_FAMILY
from dataplane.kernel.netfilter import conntrack
from dataplane.limits import Limits
from dataplane.nftables import affinity, removal
from dataplane.nftables.affinity import backend_hash, client_hash
from dataplane.state import Affinity, Protocol
from tests.harness.nftables.values import (
    NODE_ADDRESSES,
    PORT,
    SERVERS,
    SERVICE,
    endpoints,
    frontend,
    key,
    pod_port,
)

pytestmark = pytest.mark.long


def send(family, address, ports=(80,), source=""):
    with socket.socket(SOCKET_FAMILY[family], socket.SOCK_DGRAM) as sender:
        sender.bind((source, 0))
        for port in ports:
            sender.sendto(b"", (address, port))


def flows(family):
    """Who was dialled, and who answers."""
    return {
        (str(ip_address(flow.original.destination)), str(ip_address(flow.reply.source)))
        for flow in conntrack.udp_flows(family)
    }


@pytest.fixture
def a_and_b(family):
    return SERVERS[family]["a"], SERVERS[family]["b"]


@pytest.mark.parametrize("ports", [range(80, 81), range(80, 100)], ids=["one", "many"])
def test_only_the_flows_of_a_removed_backend_end(backend, family, a_and_b, ports):
    a, b = a_and_b
    keys = [key(SERVICE[family], port) for port in ports]
    backend.update_frontends(dict.fromkeys(keys, frontend(a, b)))
    for _ in range(40):
        send(family, SERVICE[family], ports)
    send(family, a, ports)
    assert flows(family) == {(SERVICE[family], a), (SERVICE[family], b), (a, a)}
    backend.update_frontends(dict.fromkeys(keys, frontend(b)))
    assert flows(family) == {(SERVICE[family], b), (a, a)}
    backend.update_frontends(dict.fromkeys(keys))
    assert flows(family) == {(a, a)}


@pytest.mark.parametrize("cause", ["a new Service", "a new backend", "a restart"])
def test_only_unanswered_connections_start_afresh(node, start, family, a_and_b, cause):
    """Each repeat of a SYN would else go the way of the first, for two minutes."""
    node.ip(["link set eth0 arp off"])  # so that a SYN leaves, and is not refused
    early, held = (key(SERVICE[family], port, Protocol.TCP) for port in (80, 81))
    nobody, (a, b) = str(ip_address(NODE_ADDRESSES[family]) + 1), a_and_b
    backend = start({held: frontend(a)} | ({early: frontend(nobody)} if cause == "a new backend" else {}))
    backend.activate()
    with (
        EchoServer(node, PORT),
        Connection(node, SERVICE[family], held.port) as connection,
        node.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as dialling,
    ):
        dialling.connect_ex((SERVICE[family], early.port))
        wanted = dict.fromkeys((early, held), frontend(b))
        if cause == "a restart":
            start(wanted).activate()
        else:
            backend.update_frontends(wanted)
            backend.maintain()
        assert select.select([], [dialling], [], 20)[1] and dialling.getpeername()
        connection.ask()


def test_a_client_that_loses_its_admission_loses_its_flow(backend, family, a_and_b):
    a, _ = a_and_b
    backend.update_frontends({key(SERVICE[family]): frontend(a)})
    send(family, SERVICE[family])
    for admitted, expected in ((NODE_ADDRESSES[family], {(SERVICE[family], a)}), (a, set())):
        ranges = frozenset([ip_network(admitted)])
        backend.update_frontends({key(SERVICE[family]): frontend(a, source_ranges=ranges)})
        assert flows(family) == expected


def test_changes_while_the_agent_was_down_end_stale_flows(node, start, family, a_and_b):
    a, b = a_and_b
    kept, moved, gone, late, foreign = (str(ip_address(SERVICE[family]) + n) for n in range(5))
    ip = "ip" if family == 4 else "ip6"
    rule = f"type nat hook output priority 0; {ip} daddr {foreign} dnat {ip} to {a};"
    node.run("nft", f"table inet operator {{ chain own {{ {rule} }}; }}")
    start({key(address): frontend(a) for address in (kept, moved, gone)}).activate()
    for address in (kept, moved, gone, late, foreign):
        send(family, address)
    assert len(flows(family)) == 5
    start({key(kept): frontend(a), key(moved): frontend(b), key(late): frontend(b)}).activate()
    assert flows(family) == {(kept, a), (foreign, a)}


def test_removal_ends_only_our_translations(node, backend, family, a_and_b):
    a, b = a_and_b
    backend.update_frontends({key(SERVICE[family]): frontend(a)})
    send(family, SERVICE[family])
    send(family, b)
    removal.remove()
    assert flows(family) == {(b, b)}


def test_a_removed_pod_leaves_no_flow_and_no_affinity(backend, family, a_and_b):
    a, b = a_and_b
    backend.update_frontends({key(SERVICE[family]): frontend(b, affinity=Affinity(7, 100))})
    for client in (a, NODE_ADDRESSES[family]):
        send(family, SERVICE[family], source=client)
    send(family, a, source=b)
    backend.remove_pod(pod_port("dpv0", a))
    clients = [str(ip_address(flow.original.source)) for flow in conntrack.udp_flows(family)]
    assert clients == [NODE_ADDRESSES[family]]
    ((remembered, token),) = affinity.current_elements(Limits())["affinity"].items()
    assert remembered.startswith(f"{client_hash(ip_address(NODE_ADDRESSES[family]))} . 7 ")
    assert {int(token)} == set(map(backend_hash, endpoints(b)))


def test_affinity_survives_a_restart(node, start, family, a_and_b):
    def sticky(*backends):
        return {key(SERVICE[family]): frontend(*backends, affinity=Affinity(7, 100))}

    a, b = a_and_b
    start(sticky(a)).activate()
    send(family, SERVICE[family])
    others = [ip_address(b) + number for number in range(200)]
    start(sticky(a, *others)).activate()
    for _ in range(3):
        send(family, SERVICE[family])
    assert flows(family) == {(SERVICE[family], a)}


def test_a_change_reads_only_the_flows_to_its_port(backend, monkeypatch, a_and_b, family):
    a, b = a_and_b
    backend.update_frontends({key(SERVICE[family]): frontend(a)})
    send(family, SERVICE[family])
    send(family, b, range(1000, 3000))
    decoded, decode = [], conntrack._decode
    monkeypatch.setattr(conntrack, "_decode", lambda *entry: decoded.append(entry) or decode(*entry))
    backend.update_frontends({key(SERVICE[family]): frontend(b)})
    assert len(decoded) == 1


def test_a_connection_that_conntrack_forgot_is_reset(node, backend, family, a_and_b):
    dialled = key(SERVICE[family], protocol=Protocol.TCP)
    backend.update_frontends({dialled: frontend(a_and_b[0])}, {dialled.address: True})
    with EchoServer(node, PORT), Connection(node, SERVICE[family], 80) as connection:
        connection.ask()
        conntrack.delete(conntrack.all_flows(family))
        with pytest.raises(ConnectionResetError):
            connection.ask()
