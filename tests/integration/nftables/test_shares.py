"""No one client takes all of conntrack. Its real size is the machine's, so the backend is told a smaller."""

import socket
from contextlib import ExitStack
from ipaddress import ip_address

import pytest

from control.lab.traffic import Connection, ask, eventually
from dataplane import overflows
from dataplane.backend import Suspect
from dataplane.kernel import conntrack_size, sysctl
from dataplane.kernel.netfilter import conntrack, readback
from dataplane.kernel.netfilter.conntrack_events import Entry
from dataplane.nftables.conntrack.client_limit import clients_over_limit
from dataplane.observation import DROP_REASONS
from dataplane.state import Endpoint, Frontend, Protocol
from tests.harness.flow_records import end
from tests.harness.nftables.hosts import FAR, POD
from tests.harness.nftables.values import NODE_ADDRESSES, PORT, frontend, key
from tests.harness.probes import outcome

pytestmark = pytest.mark.long

CAPACITY, NODE_PORT, QUIET_PORT = 200, 30080, 9000


@pytest.mark.parametrize("greedy", ["pod", "far"])
def test_a_client_over_its_share_gets_no_more_and_the_others_do(node, hosts, family, greedy, monkeypatch):
    monkeypatch.setattr(conntrack, "capacity", lambda: CAPACITY)
    monkeypatch.setattr(overflows, "_latest", {})
    address = NODE_ADDRESSES[family]
    backend = hosts.restart(
        {
            key(address, NODE_PORT, Protocol.TCP): frontend(POD[family]),
            key(address, QUIET_PORT, Protocol.TCP): Frontend(
                frozenset([Endpoint(ip_address(POD[family]), QUIET_PORT)])
            ),
        }
    )
    ways = {"pod": (hosts.pod, FAR[family], PORT), "far": (hosts.far, address, NODE_PORT)}
    source = {"pod": POD, "far": FAR}[greedy][family]
    client, target, _ = way = ways.pop(greedy)
    (others_way,) = ways.values()

    def held_back():
        backend.repair(Suspect.TABLES)
        return [
            str(ip_address(element.key))
            for element in readback.elements_of(f"over_share{family}", "dataplane")
        ]

    with ExitStack() as stack:
        listener = stack.enter_context(others_way[0].socket(family, socket.SOCK_STREAM))
        listener.bind(("", QUIET_PORT))
        listener.listen(CAPACITY)
        older = stack.enter_context(Connection(*way))
        for _ in range(CAPACITY * 3 // 4):
            stack.enter_context(Connection(client, target, QUIET_PORT))
        assert eventually(held_back) == [source]
        assert outcome(*way, "tcp") == "dropped"
        assert older.ask() and ask(*others_way) and ask(node, FAR[family], PORT)
        assert any(line.startswith(f"{source} holds more") for line in overflows.recent_messages())
        drops = [record for record in hosts.records(1) if record.drop_reason]
        assert [(DROP_REASONS[r.drop_reason], end(r, "source")[0]) for r in drops] == [
            ("flow_table_full", source)
        ]
        node.run("nft", "flush ruleset")
        assert held_back() == [source]
        conntrack.delete(conntrack.all_flows(family))
        eventually(lambda: not held_back())
        assert ask(*way)


def entries(client, count, status=conntrack.ASSURED):
    blank = Entry._make([0] * len(Entry._fields))
    return [blank._replace(source=ip_address(client).packed, status=status)] * count


def test_a_flood_shuts_out_only_its_sender():
    def over(sample):
        return list(map(str, clients_over_limit(sample, 10 * len(sample), 1000, lambda _: True)))

    real = entries("10.0.0.1", 20)
    forged = [entry for number in range(80) for entry in entries(f"192.0.2.{number}", 1, status=0)]
    assert over(real + forged) == []
    assert over(real + entries("192.0.2.1", 80, status=0)) == ["192.0.2.1"]
    assert over(real + entries("10.0.0.2", 65)) == ["10.0.0.2", "10.0.0.1"]


def test_a_node_in_a_namespace_leaves_the_machine_s_conntrack_alone(backend, problems, monkeypatch, caplog):
    monkeypatch.setattr(conntrack_size, "kube_proxy_connections", lambda: 2**30)
    monkeypatch.setattr(sysctl, "override", lambda name, *_: pytest.fail(f"{name} would be written"))
    conntrack_size.make_room(problems)
    assert "its machine must raise net/netfilter/nf_conntrack_max" in caplog.text
