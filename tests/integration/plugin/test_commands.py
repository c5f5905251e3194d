"""The plugin's listings, status, doctor and dump, and the relay that serves them."""

import io
import json
import subprocess
import sys
import tarfile

import pytest

from control.dpctl.frames import chunks_of_answer
from tests.harness.agents import wait_until_healthy


def rows_of(table, *words):
    return [row for row in map(str.split, table.splitlines()) if set(words) <= set(row)]


def test_status_says_once_what_is_equal(world, plugin):
    for node in world.nodes:
        wait_until_healthy(node)
    common, differing = plugin.output("status").split("\n\n")[:2]
    assert rows_of(common, "Nodes") == [["Nodes", "3", "of", "3", "ready"]] and rows_of(
        common, "Policy", "enforce"
    )
    assert [row[:2] for row in rows_of(differing)[1:]] == [
        [f"n{n}", b] for n, b in enumerate(world.backends, 1)
    ]
    assert [each["node"] for each in plugin.json("status", "--node", "n2")["nodes"]] == ["n2"]


def test_a_service_is_listed_once_unless_nodes_differ(world, plugin):
    same, local = world.service(world.remote), world.service(world.remote, internalTrafficPolicy="Local")
    table = plugin.output("-n", "default", "services")
    backend = f"{world.remote.address(4)}:8080"
    assert [row[4:] for row in rows_of(table, f"{same.ips[4]}:80/TCP")] == [[backend, "all"]]
    assert [row[4:] for row in rows_of(table, f"0.0.0.0:{same.node_port}/TCP")] == [[backend, "all"]]
    assert sorted(row[4:] for row in rows_of(table, f"{local.ips[4]}:80/TCP")) == [
        [backend, "n2"],
        ["none", "n1,", "n3"],
    ]
    assert plugin.json("services", "-n", "elsewhere") == []


def test_pods_nodes_and_policies_of_all_nodes(world, plugin):
    assert {("client", "n1"), ("remote", "n2")} <= {
        (pod["name"], pod["node"]) for pod in plugin.json("pods", "-A")
    }
    assert [(each["name"], each["node"]) for each in plugin.json("policies", "--pod", "third")] == [
        ("third", "n3")
    ]
    reached_from = {name: set() for name in ("n1", "n2", "n3")}
    for node in plugin.json("nodes"):
        reached_from[node["name"]].update(node["nodes"])
    assert reached_from == {"n1": {"n2", "n3"}, "n2": {"n1", "n3"}, "n3": {"n1", "n2"}}


def test_the_doctor_examines_each_node_in_its_own_network(world, plugin):
    assert plugin.output("doctor", "--check=hidden-routes") == "No faults found on 3 nodes.\n"
    route = f"{world.n1.pod_cidr(4).replace('/24', '/25')} via {world.outside.address(4)}"
    world.nodes[2].ip([f"route add {route}"])
    try:
        report = plugin.output("doctor", "--check=hidden-routes", code=1)
    finally:
        world.nodes[2].ip([f"route del {route}"])
    assert report.startswith(f"[hidden-routes] On n3: the route {route}")
    assert plugin.run("doctor", "--check=nonsense").returncode == 2


@pytest.mark.long
def test_the_dump_has_a_folder_for_each_node(world, plugin, tmp_path):
    file = tmp_path / "cluster.tar.gz"
    assert plugin.json("dump", file, "--node=n1", "--node=n2")["missingNodes"] == []
    with tarfile.open(file) as archive:
        for node in (world.n1, world.n2):
            assert (
                json.load(archive.extractfile(f"dataplane-dump/{node.name}/status.json"))["node"] == node.name
            )
            assert (
                f"{node.address(4)}/".encode()
                in archive.extractfile(f"dataplane-dump/{node.name}/addresses.txt").read()
            )
    assert "exists already" in plugin.run("dump", file).stderr


def test_the_relay_answers_one_request_after_another_and_changes_nothing(world):
    command = [sys.executable, "-m", "control.dpctl.main", f"--state-dir={world.n1.state_dir}", "relay"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:

        def answer(request):
            relay.stdin.write(request + b"\n")
            relay.stdin.flush()
            return json.load(io.BytesIO(b"".join(chunks_of_answer(relay.stdout.read))))

        assert answer(b"status")["result"]["node"] == "n1"
        for request in (
            b"dns-flush",
            b'capture {"pod": "default/client", "count": 1, "seconds": 1}',
            b"\xff",
            b"doctor 7",
        ):
            assert "error" in answer(request)
        # It leaves when its input ends, even in the middle of a stream.
        relay.stdin.write(b"follow-flows\n")
        relay.stdin.close()
        relay.stdout.read()
    assert relay.returncode == 0
