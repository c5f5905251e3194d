"""Real packets under the node's policy table, between a pod, a host behind the node, and the node."""

import socket
from ipaddress import ip_address
from itertools import product

import pytest
from scapy.layers.inet import TCP, UDP, fragment
from scapy.layers.inet6 import IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, fragment6
from scapy.layers.ipsec import AH

from control.lab.host import Host
from control.lab.traffic import Connection, EchoServer, ask, eventually
from dataplane.kernel.netfilter import conntrack
from dataplane.nftables.ruleset.names import SERVICE_LABEL
from dataplane.observation import DROP_REASONS, OUTCOMES
from dataplane.policy.primary import labels
from dataplane.policy_state import Group, PortRange, RuleAction, Subject
from dataplane.state import Protocol
from tests.harness.flow_records import end
from tests.harness.nftables.hosts import FAR, POD, plug
from tests.harness.nftables.rules import (
    CLOSED,
    DENY_ALL,
    FRIENDS,
    changes,
    joining,
    leaving,
    only,
    ports,
    rule,
)
from tests.harness.nftables.values import NODE_ADDRESSES, PORT, SERVICE, frontend, key, pod_port
from tests.harness.probes import ip_header, nft_table, send_raw

pytestmark = pytest.mark.long

NEIGHBOUR = {4: "10.244.1.3", 6: "fd00:10:244:1::3"}
TO_POD, TO_FAR = 81, 82  # ports of the Service
PROTOCOLS = ("tcp", "udp")


@pytest.fixture
def backend(hosts):
    return hosts.restart(
        {
            key(SERVICE[family], port, protocol): frontend(server[family])
            for family in (4, 6)
            for port, server in ((TO_POD, POD), (TO_FAR, FAR))
            for protocol in (Protocol.TCP, Protocol.UDP)
        }
    )


def denials(backend):
    return sum(backend.observer.totals().denials.values())


def is_denied(backend, host, address, port=PORT, protocol="udp"):
    """The kernel has counted a denial by the time that the packet is sent, so silence need not be awaited."""
    before = denials(backend)
    with host.socket(
        ip_address(address).version, socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM
    ) as client:
        client.setblocking(False)
        client.connect_ex((address, port))
        if protocol == "udp":
            client.send(b"hello")
    if denials(backend) > before:
        return True
    ask(host, address, port, protocol)
    return False


def with_generation(backend, node):
    eventually(
        lambda: (
            backend.maintain()
            or "ct label set" in node.run("nft", "list chain inet dataplane_policy allowed")
        )
    )


def of_policy(hosts, count):
    records = []
    reason = DROP_REASONS.index("policy_denied")
    eventually(
        lambda: (
            records.extend(r for r in hosts.records(0) if r.drop_reason == reason) or len(records) >= count
        )
    )
    return records


def listener(host, address, port):
    server = host.socket(ip_address(address).version, socket.SOCK_DGRAM)
    server.bind((address, port))
    server.settimeout(2)
    return server


def test_both_ends_are_judged(node, hosts, backend, family, tmp_path):
    neighbour = Host("neighbour", tmp_path / "neighbour")
    plug(node, neighbour, "dpv1", NEIGHBOUR.values())
    backend.add_pod(pod_port("dpv1", *NEIGHBOUR.values()))
    groups = {FRIENDS: joining(POD[family], NEIGHBOUR[family])}
    backend.update_policy(changes(groups=groups))
    for egress in (CLOSED, only(FRIENDS)):
        for ingress in (CLOSED, only(FRIENDS)):
            backend.update_policy(
                changes({"dpv1": Subject(CLOSED, egress), "dpv0": Subject(ingress, CLOSED)})
            )
            for protocol in PROTOCOLS:
                assert is_denied(backend, neighbour, POD[family], PORT, protocol) == (
                    CLOSED in (egress, ingress)
                )
    assert is_denied(backend, hosts.far, POD[family])
    neighbour.destroy()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_it_sees_the_backend_and_the_real_client(node, hosts, backend, family, protocol):
    groups = {FRIENDS: joining(FAR[family])}
    backend.update_policy(changes({"dpv0": Subject(*[only(FRIENDS, ports(PORT))] * 2)}, groups))
    assert ask(hosts.pod, SERVICE[family], TO_FAR, protocol).source == NODE_ADDRESSES[family]
    assert ask(hosts.far, SERVICE[family], TO_POD, protocol).server == "pod"
    assert is_denied(backend, hosts.pod, SERVICE[family], TO_POD, protocol)
    backend.update_policy(changes(groups={FRIENDS: joining(POD[family])}))
    assert ask(hosts.pod, SERVICE[family], TO_POD, protocol).server == "pod"

    backend.update_policy(changes({"dpv0": Subject(*[only(on=ports(TO_POD, TO_FAR))] * 2)}))
    assert is_denied(backend, hosts.pod, SERVICE[family], TO_FAR, protocol)
    assert is_denied(backend, hosts.far, SERVICE[family], TO_POD, protocol)


def test_it_sees_the_backend_that_someone_else_chose(node, hosts, backend, family):
    """As kube-proxy does."""
    backend.update_policy(changes({"dpv0": Subject(egress=only(on=ports(PORT, 90)))}))
    ip, server = ("ip", FAR[4]) if family == 4 else ("ip6", f"[{FAR[6]}]")
    rules = f"udp dport 90 dnat {ip} to {server}:7; udp dport 91 dnat {ip} to {server}:{PORT}"
    with nft_table(node, f"chain services {{ type nat hook prerouting priority dstnat; {rules}; }}"):
        assert is_denied(backend, hosts.pod, SERVICE[family], 90)
        assert not is_denied(backend, hosts.pod, SERVICE[family], 91)


def test_a_denied_stream_does_not_come_back_the_other_way(node, hosts, backend, family):
    backend.update_policy(changes({"dpv0": Subject(only(on=ports(7)))}))
    with_generation(backend, node)
    with hosts.pod.socket(family, socket.SOCK_STREAM) as server:
        server.bind(("", 7))
        server.listen()
        with Connection(hosts.far, POD[family], 7) as client, server.accept()[0] as accepted:
            backend.update_policy(changes({"dpv0": Subject(CLOSED)}))
            accepted.sendall(b"news")
            eventually(lambda: denials(backend) >= 2)  # it is sent again
            client.socket.setblocking(False)
            with pytest.raises(BlockingIOError):
                client.socket.recv(100)


def test_totals_outlast_the_table(node, hosts, backend):
    backend.update_policy(changes({"dpv0": Subject(CLOSED)}))
    for count in (1, 2, 3):
        assert is_denied(backend, hosts.far, POD[4])
        node.run("nft", "flush table inet dataplane_policy")
        backend.maintain()
        assert denials(backend) == count
    backend.update_policy(changes({"dpv0": None}))
    assert backend.observer.totals().drops["policy_denied"] == 3


def test_the_node_reaches_its_pods_but_is_a_peer_like_any(node, hosts, backend, family):
    backend.update_policy(changes({"dpv0": Subject(CLOSED, only(FRIENDS))}, {FRIENDS: joining()}))
    with EchoServer(node, PORT):
        for protocol in PROTOCOLS:
            assert ask(node, POD[family], PORT, protocol).server == "pod"
            assert ask(node, SERVICE[family], TO_POD, protocol).server == "pod"
            assert is_denied(backend, hosts.pod, NODE_ADDRESSES[family], PORT, protocol)
        backend.update_policy(changes(groups={FRIENDS: joining(NODE_ADDRESSES[family])}))
        assert ask(hosts.pod, NODE_ADDRESSES[family], PORT).server == "node"


def test_an_error_about_an_allowed_packet_passes(hosts, backend, family):
    backend.update_policy(changes({"dpv0": Subject(CLOSED, only(on=ports(9)))}))
    with pytest.raises(ConnectionRefusedError):
        ask(hosts.pod, FAR[family], 9, "udp")


def test_tiers_exceptions_and_many_ports(hosts, backend, family):
    wide, narrow = Group("wide", of_networks=True), Group("narrow", of_networks=True)
    groups = {wide: joining("0.0.0.0/0", "192.168.0.0/16", "::/0", "fd00::/8"), narrow: joining()}
    many = (*ports(1, 3, 5, 7), PortRange(Protocol.UDP, 8000, 8080), PortRange(Protocol.UDP, 8070, 8079))
    first = (rule(RuleAction.PASS, wide, many, but=narrow), rule(RuleAction.DENY, name="first"))
    second = (rule(RuleAction.DENY, on=ports(3), name="second"),)
    backend.update_policy(changes({"dpv0": Subject((first, second))}, groups))
    assert not is_denied(backend, hosts.far, POD[family])
    assert is_denied(backend, hosts.far, POD[family], 3)
    assert is_denied(backend, hosts.far, POD[family], 8081)
    backend.update_policy(changes(groups={narrow: joining("192.168.77.0/24", "fd00:77::/64")}))
    assert is_denied(backend, hosts.far, POD[family])
    assert backend.observer.totals().denials == {first[1].id: 2, second[0].id: 1}


@pytest.mark.parametrize("audit", [False, True])
def test_the_first_tier_to_decide_has_the_last_word(hosts, backend, family, audit):
    """The port's digits say what each tier does: 1 allows, 2 denies, 3 passes, and 4 matches nothing."""
    numbers = ["".join(digits) for digits in product("1234", repeat=3)]

    def tier(place):
        return tuple(
            rule(action, on=ports(*(int(n) for n in numbers if n[place] == digit)), name=str(place))
            for digit, action in zip("123", (RuleAction.ALLOW, RuleAction.DENY, RuleAction.PASS), strict=True)
        )

    ruleset = tuple(map(tier, range(3)))
    backend.update_policy(changes({"dpv0": Subject(ruleset)}, audit=audit))
    with hosts.far.socket(family, socket.SOCK_DGRAM) as client:
        for number in numbers:
            client.sendto(b"", (POD[family], int(number)))
    deciding = {int(n): n.index("2") for n in numbers if n.lstrip("34").startswith("2")}
    assert {each.destination_port: each.rule for each in of_policy(hosts, len(deciding))} == {
        port: ruleset[place][1].id for port, place in deciding.items()
    }


def test_a_group_holds_no_address_of_the_other_family(hosts, backend):
    """The same leading bytes."""
    backend.update_policy(
        changes({"dpv0": Subject(only(FRIENDS))}, {FRIENDS: joining("253.0.0.119", "c0a8:4d01::")})
    )
    assert all(is_denied(backend, hosts.far, address) for address in POD.values())


@pytest.mark.parametrize("path", ["in", "out", "to the node"])
def test_a_change_stops_an_open_connection_both_ways(node, hosts, backend, family, path):
    client, server, address, subject = {
        "in": (hosts.far, hosts.pod, POD, Subject(ingress=only(FRIENDS))),
        "out": (hosts.pod, hosts.far, FAR, Subject(egress=only(FRIENDS))),
        "to the node": (hosts.pod, node, NODE_ADDRESSES, Subject(egress=only(FRIENDS))),
    }[path]
    peers = FAR[family], NODE_ADDRESSES[family]
    backend.update_policy(changes({"dpv0": subject}, {FRIENDS: joining(*peers)}))
    with_generation(backend, node)
    with (
        listener(server, address[family], 7) as answering,
        Connection(client, address[family], 7, "udp") as asking,
    ):

        def exchange(word):
            asking.socket.send(word)
            heard, sender = answering.recvfrom(100)
            answering.sendto(heard, sender)
            assert (heard, asking.socket.recv(100)) == (word, word)
            return sender

        sender = exchange(b"before")
        assert any(flow.has_label(*labels.LABELS) for flow in conntrack.all_flows(family))
        backend.update_policy(changes(groups={FRIENDS: leaving(*peers)}))
        if server is node:
            with pytest.raises(PermissionError):
                answering.sendto(b"denied", sender)
        else:
            answering.sendto(b"denied", sender)
        asking.socket.send(b"denied")
        (record,) = of_policy(hosts, 1)
        assert (record.source_port, end(record, "destination")) == (asking.source_port, (address[family], 7))
        assert denials(backend) == 2
        backend.update_policy(changes(groups={FRIENDS: joining(*peers)}))
        exchange(b"after")


def test_a_label_that_comes_round_again_is_on_no_connection(node, hosts, backend, family, monkeypatch):
    monkeypatch.setattr(labels, "LABELS", frozenset([70]))
    backend.update_policy(changes({"dpv0": Subject(only(on=ports(PORT)))}))
    with_generation(backend, node)
    with Connection(hosts.far, SERVICE[family], TO_POD, "udp") as connection:
        connection.ask()
        assert any(flow.has_label(70) for flow in conntrack.udp_flows(family))
        backend.update_policy(changes({"dpv0": Subject(CLOSED)}))
        with_generation(backend, node)
        connection.socket.send(b"hello")
        assert denials(backend) == 1
        assert any(flow.has_label(SERVICE_LABEL) for flow in conntrack.udp_flows(family))


def test_a_flow_to_a_free_address_is_judged_once_a_pod_has_it(node, hosts, backend, family, tmp_path):
    backend.update_policy(changes({"dpv1": Subject(CLOSED)}))
    with_generation(backend, node)
    with Connection(hosts.far, NEIGHBOUR[family], PORT, "udp") as connection:
        connection.socket.send(b"hello")
        plug(node, neighbour := Host("neighbour", tmp_path / "neighbour"), "dpv1", NEIGHBOUR.values())
        connection.socket.send(b"hello")
    assert denials(backend) == 1
    neighbour.destroy()


@pytest.mark.parametrize("missing", ["translation", "route to the server", "route to the client"])
def test_a_packet_that_goes_astray_does_not_lift_a_denial(node, hosts, backend, family, missing):
    is_reply = missing == "route to the client"
    client, server, port = (hosts.pod, hosts.far, TO_FAR) if is_reply else (hosts.far, hosts.pod, TO_POD)
    with Connection(client, SERVICE[family], port, "udp") as connection:
        seen = connection.ask()
        backend.update_policy(changes({"dpv0": Subject(CLOSED, CLOSED)}))
        with_generation(backend, node)

        def send():
            if is_reply:
                ports = UDP(sport=PORT, dport=seen.source_port)
                send_raw(server, ip_header(FAR[family], seen.source) / ports)
            else:
                connection.socket.send(b"hello")

        if missing == "translation":
            node.run("nft", "delete table inet dataplane")
        else:
            node.ip([f"route del {POD[family]} dev dpv0"])
        send()
        if missing != "translation":
            node.ip([f"route add {POD[family]} dev dpv0"])
        backend.maintain()
        before = denials(backend)
        send()
        assert denials(backend) == before + 1


def test_fragments_and_extension_headers_meet_the_rule_for_their_port(hosts, backend, family):
    backend.update_policy(changes({"dpv0": Subject(((rule(RuleAction.DENY, on=ports(7)),),))}))
    header = ip_header(FAR[family], POD[family])
    with listener(hosts.pod, POD[family], 7) as closed, listener(hosts.pod, POD[family], 8) as allowed:
        for port in (7, 8):
            datagram = UDP(sport=7, dport=port) / bytes(3000)
            if family == 4:
                pieces = fragment(header / datagram, 1000)
            else:
                pieces = fragment6(
                    header / IPv6ExtHdrFragment(id=port) / IPv6ExtHdrDestOpt() / datagram, 1280
                )
            for piece in reversed(pieces):
                send_raw(hosts.far, piece)
        assert len(allowed.recv(4000)) == 3000
        closed.setblocking(False)
        with pytest.raises(BlockingIOError):
            closed.recv(4000)
    assert denials(backend) == 1


def test_an_authentication_header_opens_no_connection(node, hosts, backend):
    backend.update_policy(changes({"dpv0": Subject(((rule(RuleAction.DENY, on=ports(PORT)),),))}))
    with_generation(backend, node)
    header = ip_header(FAR[6], POD[6])
    syn = header / TCP(sport=7, dport=PORT)
    send_raw(hosts.far, header / AH(nh=6, payloadlen=2, icv=bytes(4)) / bytes(syn)[40:])
    send_raw(hosts.far, syn)
    totals = backend.observer.totals()
    assert (totals.drops["no_flow"], totals.drops["policy_denied"]) == (1, 1)


def test_what_is_exempt_from_conntrack_is_judged_too(node, hosts, backend, family):
    """As a node-local DNS server arranges it."""
    groups = {FRIENDS: joining(NODE_ADDRESSES[family])}
    backend.update_policy(changes({"dpv0": Subject(CLOSED, only(FRIENDS, ports(PORT)))}, groups))
    chains = (
        f"chain {hook}_ {{ type filter hook {hook} priority raw; notrack; }}"
        for hook in ("prerouting", "output")
    )
    with nft_table(node, "\n".join(chains)), EchoServer(node, PORT):
        assert ask(hosts.pod, NODE_ADDRESSES[family], PORT, "udp").server == "node"
        assert is_denied(backend, hosts.pod, NODE_ADDRESSES[family], 7)
        assert is_denied(backend, hosts.pod, FAR[family])
        assert is_denied(backend, hosts.far, POD[family])
    assert len(of_policy(hosts, 3)) == 3


def test_a_denied_connection_has_one_record_with_what_was_dialled(hosts, backend, family):
    backend.update_policy(changes({"dpv0": Subject(egress=CLOSED)}))
    with Connection(hosts.pod, SERVICE[family], TO_FAR, "udp") as connection:
        for _ in range(3):
            connection.socket.send(b"hello")
    assert is_denied(backend, hosts.pod, FAR[family], PORT, "tcp")
    translated, direct = of_policy(hosts, 2)
    assert [end(translated, name) for name in ("source", "destination", "backend")] == [
        (POD[family], connection.source_port),
        (SERVICE[family], TO_FAR),
        (FAR[family], PORT),
    ]
    assert (end(direct, "destination"), end(direct, "backend")) == ((FAR[family], PORT), None)
    assert {(OUTCOMES[each.outcome], each.rule) for each in (translated, direct)} == {
        ("dropped", DENY_ALL.id)
    }
    totals = backend.observer.totals()
    assert (totals.drops["policy_denied"], totals.denials) == (4, {DENY_ALL.id: 4})


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_audit_tells_of_a_connection_once_and_lets_it_pass(node, hosts, backend, family, protocol):
    backend.update_policy(changes({"dpv0": Subject(CLOSED, CLOSED)}, audit=True))
    with Connection(hosts.pod, SERVICE[family], TO_POD, protocol) as connection:
        assert connection.ask().server == "pod"
        with_generation(backend, node)
        assert connection.ask().server == "pod"
        (record,) = of_policy(hosts, 1)
        assert (OUTCOMES[record.outcome], record.rule) == ("audited", DENY_ALL.id)
        assert (end(record, "destination"), end(record, "backend")) == (
            (SERVICE[family], TO_POD),
            (POD[family], PORT),
        )
        totals = backend.observer.totals()
        assert (totals.drops["policy_denied"], totals.denials) == (0, {DENY_ALL.id: 1})
        backend.update_policy(changes(audit=False))
        connection.socket.send(b"hello")
        assert backend.observer.totals().drops["policy_denied"] >= 1
