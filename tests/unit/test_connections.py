"""Finding the records of one connection among those of several nodes."""

import itertools

import pytest

from control.dpctl.plugin.connections import Sighting, combined, group_by_connection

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
