"""Finding the records of one connection among those of several nodes."""

import itertools

import msgspec
import pytest

from control.dpctl.client import Agent
from control.dpctl.flow_table import result_of
from control.dpctl.plugin.agents import Agents
from control.dpctl.plugin.cluster_flows import ClusterFlows
from control.dpctl.plugin.connections import Sighting, combined, group_by_connection
from control.flow_filter import FlowFilter, FlowQuery

CLIENT, SERVER, SERVICE = ("10.244.1.2", 40000), ("10.244.2.2", 8080), ("10.96.0.1", 80)
DENIAL = {"verdict": "dropped", "dropReason": "policy_denied", "policy": "NetworkPolicy shop/db"}


def record(node, direction, start, source=CLIENT, destination=SERVER, *, end=None, **fields):
    def at(seconds):
        return f"2026-12-29T08:{int(seconds) // 60:02}:{seconds % 60:06.3f}Z"

    fields |= {"source": source, "destination": destination}
    ends = {
        name: {"ip": value[0], "port": value[1]} for name, value in fields.items() if isinstance(value, tuple)
    }
    basics = {"node": node, "direction": direction, "protocol": "TCP", "verdict": "forwarded"}
    return {**basics, "start": at(start), "end": at(end or start), **fields, **ends}


def connections(*records):
    """They must be the same in whatever order the nodes answer."""
    orders = itertools.permutations(records)
    first, *others = ([*map(combined, group_by_connection(map(Sighting, order)))] for order in orders)
    assert all(other == first for other in others)
    return first


@pytest.mark.parametrize("skew", [-2, 0, 2])
def test_three_nodes_of_a_node_port_make_one_record(skew):
    relay, masqueraded = ("192.0.2.2", 30080), ("192.0.2.2", 61000)
    at_relay = record("n2", "ingress", 10 + skew, CLIENT, relay, backend=SERVER, translatedSource=masqueraded)
    at_relay["destination"] |= {"namespace": "shop", "service": "db"}
    (found,) = connections(
        record("n1", "egress", 10, CLIENT, relay), at_relay, record("n3", "ingress", 10, masqueraded)
    )
    assert (found["node"], found["nodes"]) == ("n1", ["n1", "n2", "n3"])
    assert (found["destination"]["service"], found["backend"]["ip"]) == ("db", SERVER[0])


def test_a_denial_comes_after_the_node_that_sent_the_connection_on():
    relay, masqueraded = ("192.0.2.2", 30080), ("192.0.2.2", 61000)
    (found,) = connections(
        record("n1", "egress", 10, CLIENT, relay),
        record("n2", "ingress", 10, CLIENT, relay, backend=SERVER, translatedSource=masqueraded),
        record("n3", "ingress", 10, masqueraded, **DENIAL),
    )
    assert (found["nodes"], found["verdict"]) == (["n1", "n2", "n3"], "dropped")


def test_a_port_that_is_used_again_makes_another_connection():
    records = [
        record(node, way, start) for start in (10, 11) for node, way in (("n1", "egress"), ("n2", "ingress"))
    ]
    assert [found["nodes"] for found in connections(*records)] == [["n1", "n2"]] * 2


def test_a_denial_at_the_server_is_the_verdict_however_often_the_client_tries():
    client = record("n1", "egress", 10, CLIENT, SERVICE, end=41, backend=SERVER, endReason="timeout")
    (found,) = connections(client, *(record("n2", "ingress", start, **DENIAL) for start in (10, 25, 41)))
    assert (
        found.items() >= DENIAL.items()
        and "endReason" not in found
        and found["destination"]["ip"] == SERVICE[0]
    )


def test_repeated_denials_are_one_connection_but_refusals_are_not():
    assert len(connections(*(record("n1", "egress", start, **DENIAL) for start in (10, 25)))) == 1
    assert len(connections(*(record("n1", "egress", start, verdict="rejected") for start in (10, 25)))) == 2


def test_audits_at_both_ends_leave_one_forwarded_record():
    ends = (("n1", "egress"), ("n2", "ingress"))
    audits = (record(node, way, 10, audit=True, policy=node) for node, way in ends)
    (found,) = connections(
        *audits, *(record(node, way, 10.001, end=20, endReason="closed") for node, way in ends)
    )
    assert (found["verdict"], found["audit"], found["policy"], found["endReason"]) == (
        "forwarded",
        True,
        "n1",
        "closed",
    )


@pytest.mark.parametrize("has_ended_there", [True, False])
def test_a_connection_whose_first_attempt_was_denied_is_forwarded(has_ended_there):
    client = record("n1", "egress", 10, end=12, answered=True, endReason="closed")
    passed = [record("n2", "ingress", 11, end=12, answered=True)] * has_ended_there
    (found,) = connections(client, record("n2", "ingress", 10, **DENIAL), *passed)
    assert (found["verdict"], found["endReason"], result_of(found)) == (
        "forwarded",
        "closed",
        "denied-at-first:shop/db",
    )
    assert FlowFilter(denied=True).passes(found) and "dropReason" not in found


def test_an_open_connection_that_a_new_policy_cuts_is_dropped():
    ends = (
        record(node, way, 10, end=20, answered=True) for node, way in (("n1", "egress"), ("n2", "ingress"))
    )
    (found,) = connections(*ends, record("n2", "ingress", 11, **DENIAL))
    assert found.items() >= DENIAL.items()


class Recorded(Agent):
    """The agent of node `number`, with these ended records."""

    def __init__(self, number, records):
        super().__init__()
        self.own_node, self.records = {"addresses": [], "podCIDRs": [f"10.244.{number}.0/24"]}, records

    def send(self, request, timeout):
        name, _, arguments = request.partition(b" ")
        yield msgspec.json.encode({"result": self.own_node}) + b"\n"
        if name != b"own-node":
            query = msgspec.json.decode(arguments, type=FlowQuery)
            found = [each for each in self.records if name == b"flows" and query.passes(each)]
            yield b"".join(msgspec.json.encode(each) + b"\n" for each in found[-(query.last or 0) :]) + b"\n"


def test_a_match_is_found_behind_many_records_that_only_match_on_their_own_node():
    clients = [(CLIENT[0], port) for port in range(1, 31)]
    sent = [record("n1", "egress", client[1], client, answered=False) for client in clients]
    denials = [record("n2", "ingress", client[1], client, **DENIAL) for client in clients[1:]]
    cluster = ClusterFlows(Agents(lambda: {"n1": Recorded(1, sent), "n2": Recorded(2, denials)}))
    (found,) = cluster.ended(FlowQuery(FlowFilter(unanswered=True), last=1))
    assert found["source"]["port"] == 1
