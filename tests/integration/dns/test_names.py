"""Flow records carry the name that their client resolved."""

import json

import pytest

from control.lab.traffic import Connection, ask, eventually
from tests.harness.lab.coredns import CLUSTER_DNS
from tests.harness.lab.name_server import look_up
from tests.harness.world import PORT, query


def test_flows_are_named_on_both_backends_by_hits_and_by_replies(world):
    query(world.n1, "dns-flush")
    wanted = {}

    def visit(client, family, name):
        if name:
            look_up(client, name, family)
        with Connection(client, world.internet[family], PORT) as connection:
            connection.ask()
            wanted[client.address(family), connection.source_port] = name and name.lower()

    for family in (4, 6):
        visit(world.neighbour, family, "WWW.example.test")
        visit(world.remote, family, "www.example.test")
        visit(world.third, family, None)
        look_up(world.client, "www.example.test", family)
        look_up(world.client, "twin.example.test", family)
    eventually(lambda: len(query(world.n1, "dns-list")) == 6)
    for family in (4, 6):
        visit(world.client, family, "www.example.test")  # a hit, and later than the other name

    def named():
        lines = [
            line
            for node in world.nodes
            for line in node.dpctl("flows", f"--port={PORT}", "--last=500", "-o", "json").stdout.splitlines()
        ]
        records = [record for record in map(json.loads, lines) if record.get("protocol") == "TCP"]
        found = {(r["source"]["ip"], r["source"]["port"]): r["destination"].get("dns") for r in records}
        return wanted.keys() <= found.keys() and {source: found[source] for source in wanted}

    assert eventually(named, 30) == wanted


@pytest.mark.parametrize("node", [0, 1], ids=["ebpf", "netlink"])
def test_a_pod_may_ask_over_one_family_and_connect_over_the_other(world, node):
    pod = world.pod(world.nodes[node])
    for family, over in ((4, 6), (6, 4)):
        (address,) = look_up(pod, "www.example.test", family, server=CLUSTER_DNS[over])
        ask(pod, address, PORT)

    def names():
        lines = pod.node.dpctl(
            "flows", f"--pod={pod.name}", f"--port={PORT}", "-o", "json"
        ).stdout.splitlines()
        return len(lines) == 2 and [json.loads(line)["destination"].get("dns") for line in lines]

    assert eventually(names, 30) == ["www.example.test"] * 2
