import json

from control.lab.cluster import Lab
from control.lab.traffic import EchoServer, ask, eventually


def test_connections_made_while_no_agent_ran_are_logged_once_and_named(in_sandbox, tmp_path):
    path = tmp_path / "flows.log"
    with Lab(1, agent_args=["--backend=ebpf", f"--flow-log={path}"]) as lab:
        (node,) = lab.nodes
        client, server = lab.add_pod(node, "client"), lab.add_pod(node, "server")
        with EchoServer(server, 80):
            for port in range(10_000, 10_040):
                if port == 10_020:
                    assert node.stop_agent() == 0
                ask(client, server.address(4), 80, source_port=port)
        node.start_agent()
        eventually(lambda: path.read_text().count('"TCP"') >= 40, 30)
        assert node.stop_agent() == 0
    records = [
        found for found in map(json.loads, path.read_text().splitlines()) if found["protocol"] == "TCP"
    ]
    assert sorted(found["source"]["port"] for found in records) == list(range(10_000, 10_040))
    assert {(found["source"]["pod"], found["destination"]["pod"]) for found in records} == {
        ("client", "server")
    }
