"""Records and sums of real connections, between a pod and a server behind the node."""

import json
import socket
import struct
import time
from ipaddress import ip_address
from itertools import product

import pytest
from scapy.layers.inet import ICMP, TCP
from scapy.layers.inet6 import ICMPv6EchoRequest

from control.lab.traffic import Connection, ask, eventually
from dataplane import overflows
from dataplane.backend import Suspect
from dataplane.kernel import sysctl
from dataplane.kernel.netfilter import conntrack, nfnetlink
from dataplane.kernel.netfilter.conntrack_events import EntryDecoder
from dataplane.limits import Limits
from dataplane.nftables import table
from dataplane.nftables.conntrack import connections, observer
from dataplane.nftables.conntrack.missed_flows import ENDED_FLOWS_FILE
from dataplane.observation import CLIENTS, DROP_REASONS, END_REASONS, OUTCOMES, RECORD, TrafficKey
from dataplane.state import PeerPath, Protocol
from tests.harness.flow_records import decoded, end
from tests.harness.nftables.hosts import FAR, POD, PRECISION, local_node, uplink
from tests.harness.nftables.values import NODE_ADDRESSES, PORT, SERVICE, frontend, key, pod_port
from tests.harness.probes import ip_header, nft_table, send_raw

pytestmark = pytest.mark.long

SPARE = {4: "192.168.77.50", 6: "fd00:77::50"}


def reasons(records):
    return sorted(END_REASONS[record.end_reason] for record in records)


def tcp_key(family, port=80):
    return key(SERVICE[family], port, Protocol.TCP)


def test_a_connection_leaves_one_exact_record_and_is_summed_once(node, hosts):
    """Both families at once, since each waits for its entry to expire, with no help from the test."""
    services = {tcp_key(family): frontend(FAR[family]) for family in (4, 6)}
    observer = hosts.restart(services).observer
    wire = "".join(
        f"counter {way}{family} {{ }}\nchain {way}{family} {{ type filter hook {hook} priority 0; "
        f"meta nfproto ipv{family} meta l4proto tcp counter name {way}{family}; }}\n"
        for family in (4, 6)
        for way, hook in (("sent", "output"), ("received", "input"))
    )
    with nft_table(hosts.pod, wire):
        before = time.monotonic_ns()
        flows = {family: Connection(hosts.pod, SERVICE[family], 80) for family in (4, 6)}
        seen = {family: flow.ask() for family, flow in flows.items()}
        early = observer.take_traffic()
        assert reasons(decoded(observer.open_flows())) == ["open", "open"]
        time.sleep(0.1)
        closing = time.monotonic_ns()
        for flow in flows.values():
            flow.close()
        eventually(lambda: observer.open_flows() == b"")
        after = time.monotonic_ns()
        eventually(lambda: sum(map(len, hosts.batches)) == 2 * RECORD.size)
        records, late = hosts.records(2), observer.take_traffic()
        listing = hosts.pod.run("nft", "list counters").split()
        numbers = [int(listing[at + 1]) for at, word in enumerate(listing) if word in ("packets", "bytes")]

    for family, counts in {4: numbers[:4], 6: numbers[4:]}.items():
        (record,) = [each for each in records if end(each, "destination") == (SERVICE[family], 80)]
        assert [end(record, name) for name in ("source", "backend", "translated_source")] == [
            *((POD[family], flows[family].source_port), (FAR[family], PORT)),
            (NODE_ADDRESSES[family], seen[family].source_port),
        ]
        assert list(record[2:6]) == counts
        assert (CLIENTS[record.client], OUTCOMES[record.outcome]) == ("local", "forwarded")
        assert before < record.started < closing - PRECISION < record.ended < after + PRECISION
        summed = TrafficKey(tcp_key(family), 6, "local")
        assert (early[summed].flows, late[summed].flows) == (1, 0)
        assert [*map(int.__add__, early[summed], late[summed])][1:] == [*counts[::2], *counts[1::2]]
    assert reasons(records) == ["closed", "closed"]
    assert sum(observer.totals().durations.buckets) == 2
    assert observer.take_traffic() == {}


def test_only_pods_and_services_are_reported_or_get_our_timeouts(node, hosts, family):
    node_port = key(NODE_ADDRESSES[family], 30080, Protocol.TCP)
    backend = hosts.restart({tcp_key(family): frontend(FAR[family]), node_port: frontend(POD[family])})

    def clients():
        open_flows = decoded(backend.observer.open_flows())
        return {(end(record, "destination")[0], CLIENTS[record.client]) for record in open_flows}

    with (
        Connection(node, FAR[family], PORT) as own,
        Connection(node, SERVICE[family], 80),
        Connection(node, POD[family], PORT),
        Connection(hosts.far, NODE_ADDRESSES[family], 30080),
    ):
        local = {(SERVICE[family], "local"), (POD[family], "local")}
        assert clients() == {*local, (NODE_ADDRESSES[family], "outside")}
        backend.update_peers({"n2": PeerPath((), (ip_address(FAR[family]),), None)})
        assert clients() == {*local, (NODE_ADDRESSES[family], "cluster")}
        assert backend.observer.fill()["conntrack"].entries >= 4
    eventually(lambda: not clients())
    lingering = [
        entry for entry in map(EntryDecoder(0).decode, conntrack.all_messages()) if entry.seconds_left > 10
    ]
    assert [entry.source_port for entry in lingering if entry.protocol == Protocol.TCP] == [own.source_port]


def test_each_way_to_end_is_named(node, hosts):
    services = {tcp_key(4): frontend(FAR[4]), key(SERVICE[4]): frontend(FAR[4])}
    hosts.restart(services)
    with Connection(hosts.pod, SERVICE[4], 80) as older_than_the_agent:
        older_than_the_agent.ask()
        backend = hosts.restart(services)
        assert backend.observer.take_traffic() == {}
        older_than_the_agent.ask()
        assert [traffic.flows for traffic in backend.observer.take_traffic().values()] == [0]
        older_than_the_agent.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    with pytest.raises(ConnectionRefusedError):
        ask(hosts.pod, FAR[4], 1)
    ask(hosts.pod, SERVICE[4], 80, "udp")
    backend.update_frontends({key(SERVICE[4]): None})
    sysctl.ensure("netfilter/nf_conntrack_udp_timeout", "1")
    backend.observer.refresh()
    ask(hosts.pod, FAR[4], PORT, "udp")
    answered = time.monotonic_ns()
    records = hosts.records(4)
    assert reasons(records) == ["backend_changed", "reset", "reset", "timeout"]
    assert max(record.ended for record in records) < answered + PRECISION

    for family, echo in {4: ICMP(id=7), 6: ICMPv6EchoRequest(id=7)}.items():
        send_raw(hosts.pod, ip_header(POD[family], FAR[family]) / echo)
    backend.remove_pod(pod_port("dpv0", POD[4]))
    # As someone else would, giving no reason.
    nfnetlink.send_each(conntrack._DELETE, (flow.message for flow in conntrack.all_flows(6)))
    told = {(end(record, "source"), END_REASONS[record.end_reason]) for record in hosts.records(2)}
    assert told == {((POD[4], 7), "pod_removed"), ((POD[6], 7), "evicted")}


def test_a_dropped_connection_is_one_record_however_often_it_tries(node, hosts, family):
    pod, service = POD[family], SERVICE[family]
    services = {
        tcp_key(family, 81): frontend(),
        tcp_key(family, 82): frontend(drops_when_empty=True),
        tcp_key(family, 83): frontend(FAR[family], source_ranges=frozenset()),
        tcp_key(family, 84): frontend(FAR[family]),
        key(service, 85): frontend(),
    }
    hosts.restart(services)
    for port, flags in ((81, "S"), (82, "S"), (82, "S"), (82, "S"), (83, "S"), (84, "A")):
        send_raw(hosts.pod, packet := ip_header(pod, service) / TCP(sport=1000, dport=port, flags=flags))
    send_raw(hosts.pod, ip_header(SPARE[family], service) / TCP(sport=1000, dport=86))
    with pytest.raises(ConnectionRefusedError):
        ask(node, service, 85, "udp")
    records = sorted(hosts.records(6), key=lambda record: record.destination_port)
    assert [(OUTCOMES[record.outcome], DROP_REASONS[record.drop_reason]) for record in records] == [
        *(("rejected", "no_endpoint"), ("dropped", "no_local_endpoint"), ("dropped", "source_range")),
        *(("rejected", "no_flow"), ("rejected", "no_endpoint"), ("dropped", "spoofed_source")),
    ]
    assert {CLIENTS[record.client] for record in records} == {"local"}
    assert (end(records[0], "source"), end(records[0], "destination")) == ((pod, 1000), (service, 81))
    assert records[0][2:6] == (1, len(packet), 0, 0)

    observer = hosts.restart(services).observer
    drops = {reason: count for reason, count in observer.totals().drops.items() if count}
    assert drops == {
        "no_endpoint": 2,
        "no_local_endpoint": 3,
        "source_range": 1,
        "no_flow": 1,
        "spoofed_source": 1,
    }


def flood(host, address, ports):
    with host.socket(4, socket.SOCK_DGRAM) as sender:
        for port in ports:
            sender.sendto(b"", (address, port))


@pytest.mark.parametrize("count_open", [False, True])
def test_the_edges_have_a_drop_that_the_thread_has_not_read(hosts, monkeypatch, count_open):
    for name in ("_POLL_SECONDS", "_IDLE_POLL_SECONDS"):
        monkeypatch.setattr(observer, name, 3600)
    backend = hosts.restart({key(SERVICE[4], 81): frontend(drops_when_empty=True)})
    flood(hosts.pod, SERVICE[4], [81])
    ((edge, sums),) = eventually(lambda: backend.observer.take_edges(count_open=count_open))
    assert (DROP_REASONS[edge.drop_reason], sums.connections) == ("no_local_endpoint", 1)


@pytest.mark.parametrize("limits", [Limits(drop_record_rate=5)], ids=["lowered"])
def test_a_storm_of_drops_is_counted_rather_than_logged(node, hosts):
    ports = range(1, 201)
    backend = hosts.restart({key(SERVICE[4], port): frontend(drops_when_empty=True) for port in ports})
    flood(hosts.pod, SERVICE[4], ports)
    eventually(lambda: backend.observer.totals().drops["no_local_endpoint"] == len(ports))
    node.run("nft", "flush ruleset")
    backend.maintain()
    totals = backend.observer.totals()
    assert totals.drops["no_local_endpoint"] == len(ports)
    lost = totals.lost["rate_limit"]
    assert lost > 0 and len(hosts.records(len(ports) - lost)) + lost == len(ports)


@pytest.mark.parametrize("limits", [Limits(netlink_events_bytes=1 << 14)], ids=["lowered"])
def test_logged_and_lost_add_up_when_the_socket_overflows(hosts, monkeypatch):
    monkeypatch.setattr(observer, "_POLL_SECONDS", 3600)
    monkeypatch.setattr(connections, "_ANSWER_PATIENCE", 0)  # or unanswered flows are summed only later
    backend = hosts.restart()
    flood(hosts.pod, FAR[4], range(1, 1001))
    eventually(lambda: len(decoded(backend.observer.open_flows())) == 1000)
    assert sum(traffic.flows for traffic in backend.observer.take_traffic().values()) == 1000
    backend.remove_pod(pod_port("dpv0", POD[4]))
    lost = backend.observer.totals().lost["buffer_full"]
    assert lost > 0 and len(hosts.records(1)) + lost == 1000
    assert sum(traffic.flows for traffic in backend.observer.take_traffic().values()) == 0
    assert not backend.observer._connections._summed


def test_connections_that_end_while_no_agent_runs_are_counted_as_lost(hosts, tmp_path, monkeypatch):
    def ended_so_far():
        text = (tmp_path / ENDED_FLOWS_FILE).read_text()
        assert text, "the file is made, but not yet written"
        return json.loads(text)["ended"]

    def refused(times):
        for family, _ in product(FAR, range(times)):
            with pytest.raises(ConnectionRefusedError):
                ask(hosts.pod, FAR[family], 1)

    first = hosts.restart().observer
    eventually(lambda: ended_so_far() == 0)
    refused(times=2)
    with Connection(hosts.pod, FAR[4], PORT) as outlasting, Connection(hosts.pod, FAR[6], PORT) as ending:
        eventually(lambda: ended_so_far() == 4)
        monkeypatch.setattr(first._missed_flows, "save", lambda _: None)  # as if it were killed
        first.stop()
        monkeypatch.setattr(first, "stop", lambda: None)
        refused(times=3)
        ending.close()
        eventually(lambda: len(decoded(first.open_flows())) == 1)
        second = hosts.restart().observer
        eventually(lambda: ended_so_far() > 4)
        assert second.totals().lost["agent_down"] == 7
        assert outlasting.ask()
    assert len(hosts.records(5)) == 5


def test_a_full_conntrack_table_is_told(hosts, monkeypatch):
    monkeypatch.setattr(conntrack, "capacity", lambda: 100)  # the real limit is the whole machine's
    hosts.restart()
    before = overflows.counts().get("conntrack", 0)
    flood(hosts.pod, FAR[4], range(1, 101))
    eventually(lambda: overflows.counts().get("conntrack", 0) > before)
    assert any("raise net.netfilter.nf_conntrack_max" in line for line in overflows.recent_messages())


def test_a_kernel_without_timeout_policies_still_reports(hosts, monkeypatch):
    monkeypatch.setattr(table, "tcp_timeouts", lambda _: {"no_such_state": 1})
    hosts.restart()
    with pytest.raises(ConnectionRefusedError):
        ask(hosts.pod, FAR[4], 1)
    assert reasons(hosts.records(1)) == ["reset"]


@pytest.mark.parametrize("while_down", [False, True], ids=["running", "down"])
def test_a_flow_leaves_a_lost_address_and_follows_its_route(node, hosts, family, while_down):
    def change(*uplinks):
        hosts.restart({}, *uplinks) if while_down else backend.set_node(local_node(*uplinks))

    first, spare = NODE_ADDRESSES[family], SPARE[family]
    node.ip(f"address add {each} dev up0 {'nodad' if family == 6 else ''}" for each in (first, spare))
    backend = hosts.restart({}, uplink("up0", spare))
    with Connection(hosts.pod, FAR[family], PORT, "udp") as flow:
        assert flow.ask().source == spare
        node.ip([f"address del {spare}/{ip_address(spare).max_prefixlen} dev up0"])
        change(uplink("up0", first))
        seen = flow.ask()
        assert seen.source == first
        change(uplink("up0", first), uplink("wire", spare))
        assert flow.ask() == seen
        node.ip([f"route replace {FAR[family]} dev wire"])
        hosts.restart({}, uplink("up0", first), uplink("wire", spare)) if while_down else backend.repair(
            Suspect.EVERYTHING
        )
        assert reasons(hosts.records(2)) == ["address_changed"] * 2
