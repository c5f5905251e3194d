"""The table inside a pod, without an agent. The pod's net1 is a veth to one peer."""

import logging
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import ICMPv6PacketTooBig, IPv6

from control.lab.host import Host
from control.lab.traffic import Connection, EchoServer, ask, eventually
from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import command
from dataplane.limits import Limits
from dataplane.node.veth import Netns
from dataplane.observation import CLIENTS, OUTCOMES, Histogram, Totals
from dataplane.policy.secondary import enforcer
from dataplane.policy.secondary.enforcer import SecondaryPolicy
from dataplane.policy_state import Subject
from dataplane.problems import Problems
from tests.harness.flow_records import decoded, end
from tests.harness.nftables.rules import CLOSED, DENY_ALL, FRIENDS, changes, joining, leaving, only, ports
from tests.harness.probes import counted, ip_header, nft_table, send_raw

pytestmark = pytest.mark.long

POD = {4: "172.30.0.2", 6: "fd00:30::2"}
PEER = {4: "172.30.0.3", 6: "fd00:30::3"}
PORT = 8080
NOTHING = Totals({}, {}, Histogram([], 0), Histogram([], 0))


def connect(pod, peer, interface="net1"):
    """The kernel takes a second to notice a veth's carrier if both ends have the same index."""
    kind = f"index 7 type veth peer name eth0 netns {peer.namespace}"
    pod.run("ip", "link", "add", "name", interface, *kind.split())
    for host, link, addresses in ((pod, interface, POD), (peer, "eth0", PEER)):
        host.run("ip", "address", "add", f"{addresses[4]}/24", "dev", link)
        host.run("ip", "address", "add", f"{addresses[6]}/64", "dev", link, "nodad")
        host.run("ip", "link", "set", "dev", link, "up")
    eventually(lambda: all("state UP" in host.run("ip", "link") for host in (pod, peer)))


@pytest.fixture
def bare(in_sandbox, tmp_path):
    """A pod and its peer, not yet linked."""
    pod, peer = Host("pod", tmp_path / "pod"), Host("peer", tmp_path / "peer")
    problems = Problems(logging.getLogger(__name__))
    here = SimpleNamespace(pod=pod, peer=peer, problems=problems, records=[])
    here.namespaces = {"dpv0": Netns.of_pod(str(pod.namespace))}

    def restart(icmp_types=frozenset(), icmpv6_types=frozenset()):
        here.policy = SecondaryPolicy(icmp_types, icmpv6_types, problems, Limits())

    def update(subject=..., groups=None, audit=False, interface="net1"):
        subjects = {} if subject is ... else {f"dpv0/{interface}": subject}
        here.policy.update(changes(subjects, groups, audit), here.namespaces)

    def totals():
        here.records += decoded(here.policy.maintain())
        return here.policy.add_to(NOTHING)

    here.restart, here.update, here.totals = restart, update, totals
    restart()
    yield here
    for host in (pod, peer):
        if host.namespace.exists():
            host.destroy()


@pytest.fixture
def here(bare):
    connect(bare.pod, bare.peer)
    with EchoServer(bare.pod, PORT), EchoServer(bare.peer, PORT):
        yield bare


def denials(here):
    return sum(here.totals().denials.values())


def assert_denied(here, host, address, port=PORT):
    before = denials(here)
    with Connection(host, address, port, "udp") as connection:
        if host is here.pod:
            with pytest.raises(PermissionError):
                connection.socket.send(b"hello")
        else:
            connection.socket.send(b"hello")
        eventually(lambda: denials(here) > before)
    return connection.source_port


def tables(host):
    return host.run("nft", "list tables").splitlines()


def pings(host, address):
    return " 1 received" in host.run("ping", "-c1", "-W2", address, check=False)


def test_each_side_has_its_rules_and_neighbours_are_found(here, family):
    here.update(Subject(only(FRIENDS, ports(PORT)), CLOSED), {FRIENDS: joining(PEER[family])})
    assert {ask(here.peer, POD[family], PORT, protocol).server for protocol in ("tcp", "udp")} == {"pod"}
    inward = assert_denied(here, here.peer, POD[family], 7)
    outward = assert_denied(here, here.pod, PEER[family])
    assert [
        (end(each, "source"), end(each, "destination"), CLIENTS[each.client]) for each in here.records
    ] == [
        ((PEER[family], inward), (POD[family], 7), "outside"),
        ((POD[family], outward), (PEER[family], PORT), "local"),
    ]
    size = 33 if family == 4 else 53
    assert {(each.rule, OUTCOMES[each.outcome], each.sent_bytes) for each in here.records} == {
        (DENY_ALL.id, "dropped", size)
    }
    assert here.totals().drops == {"policy_denied": 2}
    assert ask(here.pod, POD[family], PORT).server == "pod"
    here.update(groups={FRIENDS: leaving(PEER[family])})
    assert_denied(here, here.peer, POD[family])
    here.update(None, {FRIENDS: None})
    assert (tables(here.pod), ask(here.pod, PEER[family], PORT).server) == ([], "peer")


@pytest.mark.parametrize("inward", [True, False], ids=["inward", "outward"])
@pytest.mark.parametrize("is_allowed", [True, False], ids=["allowed", "denied"])
def test_a_connection_from_before_the_table_keeps_its_direction(here, family, inward, is_allowed):
    """Its server speaks first, and the rules for a connection the other way say the opposite."""
    client, server, address = (here.peer, here.pod, POD) if inward else (here.pod, here.peer, PEER)
    with server.socket(family, socket.SOCK_STREAM) as listener, ExitStack() as stack:
        listener.bind(("", 7))
        listener.listen()
        asking = stack.enter_context(Connection(client, address[family], 7)).socket
        answering = stack.enter_context(listener.accept()[0])
        here.update(Subject(egress=CLOSED) if inward == is_allowed else Subject(ingress=CLOSED))
        answering.sendall(b"news")
        if is_allowed:
            assert (asking.recv(100), denials(here)) == (b"news", 0)
        else:
            eventually(lambda: denials(here))
            assert end(here.records[0], "destination") == (address[family], 7)
            asking.setblocking(False)
            with pytest.raises(BlockingIOError):
                asking.recv(100)


def test_only_configured_icmp_types_pass_and_are_answered(here, family):
    here.update(Subject(CLOSED, CLOSED))
    here.pod.run("ping", "-c1", "-W0.01", PEER[family], check=False)
    assert denials(here) == 1
    assert (here.records[0].protocol, end(here.records[0], "destination")) == (
        {4: 1, 6: 58}[family],
        (PEER[family], 0),
    )
    here.restart({8}, {128})
    here.update(Subject(CLOSED, CLOSED))
    assert pings(here.pod, PEER[family])
    assert pings(here.peer, POD[family])
    assert_denied(here, here.peer, POD[family])


def test_too_big_passes_although_conntrack_knows_nothing_of_it(here, family):
    here.update(Subject(CLOSED, CLOSED))
    error = ICMP(type=3, code=4, nexthopmtu=1300) if family == 4 else ICMPv6PacketTooBig(mtu=1300)
    quoted = (IP if family == 4 else IPv6)(src=POD[family], dst=PEER[family]) / UDP(sport=7, dport=7)
    rules = """counter arrived { }
        chain later { type filter hook input priority 0
            icmp type 3 counter name arrived; icmpv6 type 2 counter name arrived; }"""
    with nft_table(here.pod, rules):
        send_raw(here.peer, ip_header(PEER[family], POD[family]) / error / quoted)
        assert eventually(lambda: counted(here.pod, "arrived")) == 1


def test_multicast_listeners_are_heard(here):
    here.update(Subject(CLOSED, CLOSED))
    rules = """counter reports { }
        chain wire { type filter hook prerouting priority 0; icmpv6 type 143 counter name reports; }"""
    with nft_table(here.peer, rules):
        here.pod.ip(["address add fd00:30::77/64 dev net1"])
        eventually(lambda: counted(here.peer, "reports"))
    assert denials(here) == 0


@pytest.mark.parametrize("interface", ["net1", 'a"accept#', "net*", "$x\\;{}", "réseau"])
def test_an_interface_may_come_later_and_have_any_name(bare, interface):
    bare.update(Subject(CLOSED), interface=interface)
    connect(bare.pod, bare.peer, interface)
    assert_denied(bare, bare.peer, POD[4])
    assert bare.problems.lines() == []


@pytest.mark.parametrize("interface", ["net*", "net1:0", "net1\0", 'net1" drop #', "net1" + "x" * 20, ""])
def test_a_name_stands_for_no_other_interface(here, interface):
    here.update(Subject(CLOSED), interface=interface)
    assert ask(here.peer, POD[4], PORT).server == "pod"


def test_audit_tells_of_a_connection_once(here, family):
    with Connection(here.peer, POD[family], PORT) as older:
        older.ask()
        here.update(Subject(CLOSED, CLOSED), audit=True)
        with Connection(here.pod, PEER[family], PORT) as newer:
            assert [each.ask().server for each in (older, newer) * 2] == ["pod", "peer"] * 2
            totals = here.totals()
    assert (totals.drops, totals.denials) == ({}, {DENY_ALL.id: 2})
    assert [OUTCOMES[each.outcome] for each in here.records] == ["audited"] * 2


def test_a_flood_is_counted_but_not_all_told(here):
    here.update(Subject(CLOSED))
    assert_denied(here, here.peer, POD[4])
    with here.peer.socket(4, socket.SOCK_DGRAM) as sender:
        for port in range(1, 400):
            sender.sendto(b"", (POD[4], port))
    eventually(lambda: denials(here) == 400)
    assert (len(here.records), here.totals().lost) == (256, {"rate_limit": 144, "buffer_full": 0})


def test_damage_is_repaired(here):
    here.update(Subject(CLOSED))
    here.pod.run("nft", "flush ruleset")
    assert_denied(here, here.peer, POD[4])


def test_a_successor_and_uninstalling_clear_what_was_left(here):
    here.update(Subject(CLOSED))
    here.restart()
    here.policy.maintain()
    assert tables(here.pod) == ["table inet dataplane_policy"]
    here.update()
    assert tables(here.pod) == []
    here.update(Subject(CLOSED))
    (remnant,) = enforcer.leftovers(here.namespaces.values())
    remnant.remove()
    assert tables(here.pod) == []


def test_nft_is_needed_only_for_a_subject_and_a_failure_is_retried(here, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr(command, "find_tool", lambda _: None)
        here.update()
        with pytest.raises(DataplaneError, match=r"cannot enforce policy in .*install the package nftables"):
            here.update(Subject(CLOSED))
        assert len(here.problems.lines()) == 1
    assert_denied(here, here.peer, POD[4])
    assert here.problems.lines() == []


def test_a_namespace_ends_with_its_pod(bare):
    connect(bare.pod, bare.peer)
    bare.update(Subject(CLOSED))
    assert_denied(bare, bare.peer, POD[4])
    bare.pod.destroy()
    eventually(lambda: "eth0" not in bare.peer.run("ip", "link"))
    bare.policy.maintain()
    assert "no longer there" in bare.problems.lines()[0]
    bare.namespaces.clear()
    bare.update(None)
    assert bare.problems.lines() == []
