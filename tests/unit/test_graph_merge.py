"""Joining the nodes' sums, and drawing them. tests/integration/plugin does it with real traffic."""

import json
import shutil
import subprocess

import msgspec
import pytest

from control.dpctl.graph import formats
from control.dpctl.graph.merge import merge_graphs
from control.graph_edges import OTHER_UNKNOWN, Counts, Edge, End, NodeGraph
from tests.harness.prerequisites import require

CART, DB, N1 = End("shop", "Deployment/cart"), End("shop", "StatefulSet/db"), End(node="n1")
VIA_SERVICE, OUTSIDER = End("shop", "StatefulSet/db", "db"), End(ip="192.0.2.1")
DENIED = {"verdict": "dropped", "drop_reason": "policy_denied", "policy": "NetworkPolicy shop/db"}


def seen(
    source, destination, connections, unanswered=0, *, port=5432, verdict="forwarded", answered=100, **fields
):
    edge = Edge(source, destination, verdict, "TCP", port, **fields)
    return msgspec.Raw(msgspec.json.encode(edge)), Counts(
        connections, unanswered, last_answered=answered * (unanswered < connections), last_seen=100
    )


def merged(*nodes, is_whole=True):
    graphs = [NodeGraph(f"n{number}", 50, list(edges)) for number, edges in enumerate(nodes, 1)]
    return merge_graphs(graphs, is_whole=is_whole)


def summary(*nodes, **options):
    def name(end):
        return "+".join(value.rpartition("/")[2] for field, value in end.items() if field != "namespace")

    return {
        (name(e["source"]), name(e["destination"]), e["verdict"]): (e["connections"], e["unanswered"])
        for e in merged(*nodes, **options)
    }


@pytest.mark.parametrize("arrived", [98, 100, 103])
def test_a_connection_between_nodes_counts_once_with_its_service(arrived):
    nodes = (
        [seen(CART, VIA_SERVICE, 100, left=True)],
        [seen(CART, DB, arrived, arrived=True), seen(CART, VIA_SERVICE, 7)],
    )
    assert summary(*nodes) == {("cart", "db+db", "forwarded"): (107, 0)}


def test_what_the_server_denies_is_not_also_forwarded_however_often_it_is_tried():
    nodes = [seen(CART, VIA_SERVICE, 10, 10, left=True)], [seen(CART, DB, 35, arrived=True, **DENIED)]
    assert summary(*nodes) == {("cart", "db+db", "dropped"): (10, 0)}
    assert [(edge["policy"], edge["nodes"]) for edge in merged(*nodes)] == [(DENIED["policy"], ["n1", "n2"])]


def test_connections_that_were_answered_are_never_shown_as_denied():
    denials = [seen(CART, DB, 1, arrived=True, **DENIED)]  # the node that let the others in has gone
    earlier = merged([seen(CART, DB, 1001, 1, left=True, answered=60)], denials)
    assert [(each["verdict"], each["connections"], each["lastSeen"][-6:]) for each in earlier] == [
        ("dropped", 1, "01:40Z"),
        ("forwarded", 1000, "01:00Z"),
    ]
    before_the_period = [seen(CART, DB, 1001, 1, left=True, answered=40)]
    assert summary(before_the_period, denials) == {("cart", "db", "dropped"): (1, 0)}


def test_a_connection_counts_once_although_only_one_node_had_room_for_its_name():
    def unnamed(source, connections, **fields):
        edge = Edge(source, OTHER_UNKNOWN, "forwarded", **fields)
        return msgspec.Raw(msgspec.json.encode(edge)), Counts(connections, last_answered=100, last_seen=100)

    named = {("cart", "db", "forwarded"): (4, 0)}
    arrived = [seen(CART, DB, 4, arrived=True)]
    assert summary([unnamed(CART, 5, left=True)], arrived) == named | {
        ("cart", "unknown", "forwarded"): (1, 0)
    }
    assert summary([unnamed(OTHER_UNKNOWN, 4, left=True)], arrived) == named
    assert summary([seen(CART, DB, 4, left=True)], [unnamed(CART, 4, arrived=True)]) == named


def test_one_backend_of_several_may_deny():
    nodes = (
        [seen(CART, VIA_SERVICE, 30, 12, left=True)],
        [seen(CART, DB, 10, arrived=True, **DENIED)],
        [seen(CART, DB, 20, 2, arrived=True)],
    )
    assert summary(*nodes) == {("cart", "db+db", "dropped"): (10, 0), ("cart", "db+db", "forwarded"): (20, 2)}


def test_an_open_connection_that_a_new_policy_cuts_is_shown():
    nodes = (
        [seen(CART, DB, 5, left=True)],
        [seen(CART, DB, 5, arrived=True), seen(CART, DB, 1, arrived=True, **DENIED)],
    )
    assert summary(*nodes) == {("cart", "db", "dropped"): (1, 0), ("cart", "db", "forwarded"): (5, 0)}


def test_a_nodes_own_connections_are_told_from_those_that_it_masquerades():
    relayed = [seen(OUTSIDER, VIA_SERVICE, 100, left=True, left_as="n1")]
    outside = {("192.0.2.1", "db+db", "forwarded"): (100, 0)}
    assert summary(relayed, [seen(N1, DB, 102, arrived=True)]) == outside
    assert summary(relayed, [seen(N1, DB, 140, arrived=True)]) == outside | {
        ("n1", "db", "forwarded"): (40, 0)
    }


def test_the_server_speaks_for_a_client_whose_node_is_silent():
    nodes = [seen(CART, VIA_SERVICE, 10, left=True)], [seen(CART, DB, 25, arrived=True)]
    assert summary(*nodes, is_whole=False) == {
        ("cart", "db+db", "forwarded"): (10, 0),
        ("cart", "db", "forwarded"): (15, 0),
    }


def test_a_connection_to_another_nodes_port_is_shown_with_its_service():
    nodes = [seen(CART, End(node="n2"), 4, port=30080)], [seen(CART, VIA_SERVICE, 4, node_port=("n2", 30080))]
    assert summary(*nodes) == {("cart", "db+db", "forwarded"): (4, 0)}
    assert summary(nodes[0], is_whole=False) == {("cart", "n2", "forwarded"): (4, 0)}


def test_an_audit_adds_a_policy_and_no_connection():
    audited = DENIED | {"verdict": "audited"}
    (edge,) = merged(
        [
            seen(CART, VIA_SERVICE, 3, left=True),
            seen(CART, VIA_SERVICE, 3, **audited | {"policy": "NetworkPolicy shop/cart"}),
        ],
        [seen(CART, DB, 3, arrived=True), seen(CART, DB, 3, arrived=True, **audited)],
    )
    assert (edge["verdict"], edge["connections"], formats.health_of(edge)) == ("forwarded", 3, "audited")
    assert edge["wouldBeDeniedBy"] == ["NetworkPolicy shop/cart", "NetworkPolicy shop/db"]


@pytest.mark.parametrize(
    ("fields", "health"),
    [
        ({"unanswered": 2}, "failing"),
        ({"refused": 2}, "failing"),
        ({"unanswered": 1}, "fine"),
        ({"unanswered": 100, "protocol": "UDP"}, "fine"),
        ({"unanswered": 100, "protocol": "UDP", "port": 53}, "failing"),
        ({"verdict": "rejected", "dropReason": "no_endpoint"}, "failing"),
    ],
)
def test_which_edges_fail(fields, health):
    assert formats.health_of(merged([seen(CART, DB, 100)])[0] | fields) == health


HOSTILE = 'a"]; x -> y [label="\\N<b>&amp;|#35;`\x1b\n'


def test_names_stay_text_for_graphviz():
    require(shutil.which("dot"), "graphviz")
    source = "\n".join(
        formats.dot_lines(merged([seen(CART, End(dns=HOSTILE), 1), seen(CART, DB, 1, **DENIED)]))
    )
    drawn = json.loads(
        subprocess.run(["dot", "-Tjson"], input=source, capture_output=True, text=True, check=True).stdout
    )
    texts = {step["text"] for each in drawn["objects"] for step in each.get("_ldraw_", ()) if "text" in step}
    assert texts == {"shop", "Deployment/cart", "StatefulSet/db", HOSTILE[:-2] + "\\x1b\\n"}
    assert [edge["style"] for edge in drawn["edges"]] == ["solid", "dashed"]


def test_names_stay_text_for_mermaid():
    lines = list(
        formats.mermaid_lines(merged([seen(CART, End(dns=HOSTILE), 1), seen(CART, DB, 1, **DENIED)]))
    )
    assert lines[1].startswith('  v0["a#34;#93;#59; x -#62; y') and not set(lines[1][6:-2]) & set(
        '"<>[]|`&\\'
    )
    assert lines[-3:] == [
        '  v1 -->|"5432/TCP (1)"| v0',
        '  v1 -.->|"5432/TCP (1) denied#58;shop/db"| v2',
        "  linkStyle 1 stroke:#c62828,color:#c62828",
    ]
