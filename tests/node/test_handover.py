"""Two pods' agents on one node, and going back to an earlier release."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from control.defaults import PROBE_SOCKET
from control.lab.cluster import Lab
from control.lab.traffic import eventually
from tests.node.agents import PATIENCE, OtherRelease, restart, status
from tests.node.steady import check_basics
from tests.node.test_restart import all_traffic
from tests.traffic.world import query

PROBE = Path(__file__).parents[2] / "deploy/image/bin/probe"


class AgentPod:
    def __init__(self, node, folder):
        self._node, self._folder, self._log = node, folder, folder / "log"
        folder.mkdir()

    @contextmanager
    def running(self, *flags):
        node = self._node
        command = [
            sys.executable,
            "-m",
            "control.agent.main",
            f"--node-name={node.name}",
            *node.folder_flags(),
        ]
        command += [*node.agent_args, f"--pod-dir={self._folder}", *flags]
        with node.entered(), self._log.open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def wait_for(self, words, times=1):
        eventually(lambda: self._log.read_text().count(words) == times, PATIENCE)

    def complaint(self, path="/readyz"):
        done = subprocess.run([sys.executable, PROBE, self._folder / PROBE_SOCKET, path], capture_output=True)
        assert bool(done.returncode) == bool(done.stderr)
        return done.stderr.decode()


def test_the_newer_pod_runs_the_node_for_as_long_as_it_lives(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pods")  # a socket's path must be short
    old, new = AgentPod(world.n1, folder / "old"), AgentPod(world.n1, folder / "new")
    assert "does not answer" in old.complaint()
    with all_traffic(world):
        with old.running():
            old.wait_for("waiting for the running agent")
            assert "another agent" in old.complaint() and not old.complaint("/livez")
            world.n1.stop_agent()
            old.wait_for("serving pods")
            with new.running("--uplink=absent") as refused:
                assert refused.wait(PATIENCE) == 2
            assert not old.complaint()
            with new.running():
                new.wait_for("serving pods")
                old.wait_for("standing by")
                assert (old.complaint(), new.complaint()) == ("", "")
            old.wait_for("serving pods", times=2)

        with new.running(), old.running() as restarted:
            new.wait_for("serving pods")
            old.wait_for("standing by")
            restarted.terminate()
            assert restarted.wait(PATIENCE) == 0
            new.wait_for("handing", times=0)


@pytest.mark.parametrize("compiles", [True, False])
def test_a_pods_first_start_compiles_early_and_can_still_fall_back(in_sandbox, compiles, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod")
    with Lab(nodes=1, agents=False) as lab:
        (node,) = lab.nodes
        release = OtherRelease(node, folder)
        release.append("" if compiles else "#error a bad release")
        node.start_agent(f"--pod-dir={folder}", wrapper=release.wrapper)
        assert status(node)["backend"] == ("ebpf" if compiles else "netlink")
        assert len(list(node.bpffs_dir.glob("programs/*"))) == compiles
        assert node.agent_log().count("the end of bcc's output") == (not compiles)


def with_later_fields(value):
    """As a later release may write it: every record has a field that this one does not know."""
    if isinstance(value, list):
        return list(map(with_later_fields, value))
    if not isinstance(value, dict):
        return value
    is_record = not value.keys().isdisjoint({"version", "veth", "leases", "address", "original"})
    return {key: with_later_fields(item) for key, item in value.items()} | (
        {"later": [1]} if is_record else {}
    )


def test_a_rollback_keeps_pods_and_their_addresses(world, backend, tmp_path):
    node, later = world.n1, OtherRelease(world.n1, tmp_path)
    later.append("// a later release")
    with all_traffic(world):
        restart([node], f"--flow-log={tmp_path / 'flows'}", wrapper=later.wrapper)
        added = world.pod(node)
        pods = query(node, "pods")
        node.stop_agent()
        files = list(node.state_dir.glob("*.json"))
        assert {"ipam.json", "flow-losses.json"} <= {file.name for file in files}
        for file in files:
            state = json.loads(file.read_text())
            assert state["version"] == 1
            file.write_text(json.dumps(with_later_fields(state)))
        node.start_agent()
        assert query(node, "pods") == pods
        another = world.pod(node)
    assert not {*another.addresses.values()} & {*added.addresses.values(), *world.client.addresses.values()}
    world.remove_pod(added)
    world.remove_pod(another)
    check_basics(world)


@pytest.mark.parametrize("name", ["ipam.json", "sysctls.json"])
def test_state_of_an_unknown_version_is_named_and_left_alone(world, name):
    node, file = world.n1, world.n1.state_dir / name
    node.stop_agent()
    before = file.read_text() if file.exists() else '{"version": 1, "loans": {}}'
    file.write_text('{"version": 2}')
    try:
        node.start_agent(wait=False)
        assert node.agent.wait(PATIENCE) == 1
        assert f"{file}: it has version 2, and this agent reads only version 1" in node.agent_log()
        assert file.read_text() == '{"version": 2}'
    finally:
        file.write_text(before)
