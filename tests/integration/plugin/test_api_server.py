"""The plugin's way through an API server, with many nodes and with some that fail."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from click.testing import CliRunner

from control.dpctl.plugin.main import plugin as command_line
from tests.harness.lab.made_up_cluster import MadeUpCluster
from tests.harness.lab.stand_in_api import StandInApi, agent_pod
from tests.harness.plugin import Plugin


@pytest.fixture(scope="module")
def cluster():
    return MadeUpCluster(nodes=20, workloads=200, namespaces=5, replicas=2, calls=3, connections_per_call=2)


@pytest.fixture
def server(cluster, tmp_path):
    with StandInApi(tmp_path, cluster.agents) as running:
        running.plugin = Plugin("--kubeconfig", running.kubeconfig)
        yield running


def test_every_connection_of_many_nodes_counts_once_with_one_exec_for_each_node(cluster, server):
    flows = server.plugin.flows("--last=100000")
    assert sorted(server.entered) == sorted(cluster.agents)
    assert len(flows) == cluster.connections and all("service" in flow["destination"] for flow in flows)
    assert sum(flow["verdict"] == "dropped" for flow in flows) == cluster.denied > 0
    edges = server.plugin.json("graph")["edges"]
    assert sum(edge["connections"] for edge in edges) == cluster.connections
    assert sum(edge["connections"] for edge in edges if "policy" in edge) == cluster.denied

    denied = next(flow for flow in flows if flow["verdict"] == "dropped" and len(flow["nodes"]) == 2)
    service = denied["destination"]["service"]
    assert denied in server.plugin.flows("--denied", "--service", service)
    assert server.plugin.flows("--last=7") == sorted(
        sorted(flows, key=lambda flow: flow["end"])[-7:], key=lambda flow: flow["start"]
    )


def test_nodes_that_do_not_answer_are_named_with_their_reason_and_the_rest_is_shown(server):
    server.agents |= {
        "worker-1": 403,
        "worker-2": 403,
        "worker-3": None,
        "worker-4": "Error: No such command 'relay'.\n",
    }
    server.pods[5] = agent_pod("worker-5", state="waiting")
    done = server.plugin.run("graph", "--request-timeout=3s", "-o", "json")
    assert done.returncode == 1 and '"Deployment/service-0"' in done.stdout
    assert done.stdout.split('"missingNodes":')[1].split('"')[1::2] == [f"worker-{n}" for n in range(1, 6)]
    reasons = dict(
        line.removeprefix("kubectl dataplane: no answer from ").split(": ", 1)
        for line in done.stderr.splitlines()
    )
    assert "dataplane-agent-viewer" in reasons.pop("worker-1, worker-2")
    assert reasons == {
        "worker-3": "it said nothing for 3 s",
        "worker-4": "its agent is older than this plugin: upgrade it",
        "worker-5": "its agent's pod is not running (CrashLoopBackOff)",
    }


def test_during_a_roll_the_pod_that_stays_is_asked(cluster, server):
    server.agents["new"] = cluster.agents["worker-0"]
    server.pods[:1] = [
        agent_pod("worker-0", "new", ready=False),
        agent_pod("worker-0", deletionTimestamp="2026-12-29T08:00:00Z"),
    ]
    assert server.plugin.json("graph", "--node=worker-0")["missingNodes"] == []
    assert server.entered == ["new"]


def test_a_terminal_is_shown_the_progress(server):
    ours, theirs = pty.openpty()
    with subprocess.Popen([*server.plugin.command, "graph"], stdout=subprocess.DEVNULL, stderr=theirs):
        os.close(theirs)
        shown = b""
        with suppress(OSError), os.fdopen(ours, "rb", buffering=0) as terminal:
            while chunk := terminal.read(4096):
                shown += chunk
    assert b"Asked 7 of 20 nodes" in shown and shown.endswith(b"\r\x1b[K")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--context=stranger", "Unauthorized"),
        ("--context=nowhere", "nowhere"),
        ("--agent-namespace=other", "give --agent-namespace"),
        ("--node=worker-99", "no agent runs on worker-99"),
        ("--kubeconfig=/missing", "--kubeconfig /missing: [Errno 2] No such file"),
        ("--kubeconfig=/proc/self/status", "--kubeconfig /proc/self/status"),
    ],
)
def test_a_wrong_way_to_the_cluster_is_named(server, arguments, words):
    done = CliRunner().invoke(command_line, ["--kubeconfig", str(server.kubeconfig), "status", arguments])
    assert (type(done.exception).__name__, words in str(done.exception)) == ("DataplaneError", True), (
        done.exception
    )


def test_it_needs_nothing_that_only_a_node_has(server):
    script = (
        "import sys; from control.dpctl.plugin.main import plugin; import control.dpctl.ui.answers;"
        "plugin(sys.argv[1:], standalone_mode=False); print(*sys.modules, file=sys.stderr)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, f"--kubeconfig={server.kubeconfig}", "flows"],
        capture_output=True,
        text=True,
    )
    loaded = set(done.stderr.split())
    assert "websocket" in loaded, done.stderr
    assert not loaded & {"pyroute2", "inotify_simple", "dataplane.kernel", "dataplane.ebpf", "control.agent"}


def test_every_command_shows_an_example():
    assert [
        name for name, each in command_line.commands.items() if "kubectl dataplane" not in each.help
    ] == []


@pytest.mark.long
def test_a_relay_that_was_cut_while_idle_is_replaced(server):
    whole, server.cuts_idle_relays = server.plugin.flows("--last=5"), True
    assert server.plugin.flows("--last=5") == whole and len(whole) == 5
