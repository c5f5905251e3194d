"""Two pods' agents on one node, and going back to an earlier release."""

import json
import subprocess
import sys
from contextlib import ExitStack
from signal import SIGKILL

import pytest

from control.agent.health.report import ReportFile
from control.agent.startup.handover import Handover
from control.agent.startup.options import parse_options
from control.defaults import HANDOVER_FILE, HEALTH_FILE
from control.lab.cluster import Lab
from control.lab.traffic import eventually
from tests.harness.agent_pod import AgentPod
from tests.harness.agents import PATIENCE, OtherRelease, restart, status
from tests.harness.load_balancer import HealthCheck, all_pass, health_checked, probes_of
from tests.harness.releases import running_from
from tests.harness.steady import all_traffic, check_basics
from tests.harness.world import query

pytestmark = pytest.mark.long

HERE, ELSEWHERE, ADDED = 32701, 32702, 32703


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
            eventually(lambda: not old.complaint(), PATIENCE)  # it serves a moment before it is ready
            with new.running("--uplink=absent") as refused:
                assert refused.wait(PATIENCE) == 2
            assert not old.complaint()
            with new.running():
                new.wait_for("serving pods")
                old.wait_for("standing by")
                assert not old.complaint()
                eventually(lambda: not new.complaint(), PATIENCE)
            old.wait_for("serving pods", times=2)

        with new.running(), old.running() as restarted:
            new.wait_for("serving pods")
            old.wait_for("standing by")
            restarted.terminate()
            assert restarted.wait(PATIENCE) == 0
            new.wait_for("handing", times=0)


def checked_service(world, port, endpoint):
    return world.service(endpoint, externalTrafficPolicy="Local", healthCheckNodePort=port)


def test_no_health_check_fails_in_a_roll_a_take_back_or_a_pods_replacement(world, tmp_path_factory):
    node, outside, folder = world.n1, world.outside, tmp_path_factory.mktemp("pods")
    old, new, replacement = (AgentPod(node, folder / name) for name in ("old", "new", "replacement"))
    moving = checked_service(world, HERE, world.client)
    removed = checked_service(world, ELSEWHERE, world.remote)
    before, after = probes_of(node, {HERE: 200, ELSEWHERE: 503}), probes_of(node, {HERE: 503, ADDED: 200})
    (folder / "empty").mkdir()
    # It reads no Node, so it can only answer what the last agent did.
    lost = f"--manifests={folder / 'empty'}"

    node.stop_agent(SIGKILL)
    with old.running(lost):
        eventually(lambda: all_pass(outside, before), PATIENCE)

    with old.running() as first, ExitStack() as stack:
        old.wait_for("serving pods")
        with (
            health_checked(outside, before),
            health_checked(node, [HealthCheck("127.0.0.1", 19249, "/livez")]),
        ):
            with new.running(lost) as bad:
                old.wait_for("standing by")
                bad.terminate()
                assert bad.wait(PATIENCE) == 0
            old.wait_for("serving pods", times=2)
            with new.running("--metrics-bind-address=192.0.2.1:19249") as failing:  # once it has the node
                assert failing.wait(PATIENCE) == 2
            old.wait_for("serving pods", times=3)
            second = stack.enter_context(new.running())
            new.wait_for("serving pods")
            eventually(lambda: old.log().rpartition("serving pods")[2].count("standing by"), PATIENCE)

        # The one that stands by must follow, since the other may crash.
        checked_service(world, ADDED, world.client)
        world.set_endpoints(moving, world.remote)
        world.edit(removed, externalTrafficPolicy="Cluster", healthCheckNodePort=None)
        eventually(lambda: all_pass(outside, after))
        eventually(lambda: HealthCheck(node.address(4), ELSEWHERE).send(outside) == "ConnectionRefusedError")
        eventually(lambda: node.run("ss", "-Hltnp", f"sport = {ADDED}").count(f"pid={first.pid},") == 2)
        second.kill()
        second.wait()
        with health_checked(outside, after):
            old.wait_for("serving pods", times=4)
            first.terminate()
            old.wait_for("asked to stop")
            stack.enter_context(replacement.running())
            assert first.wait(PATIENCE) == 0
            replacement.wait_for("serving pods")


def test_the_last_release_is_answered_for_and_gets_its_ports_back(world, last_release, tmp_path_factory):
    node, folder = world.n1, tmp_path_factory.mktemp("pods")
    old, new, back = (AgentPod(node, folder / name) for name in ("old", "new", "back"))
    checked_service(world, HERE, world.client)
    checked_service(world, ELSEWHERE, world.remote)
    probes = probes_of(node, {HERE: 200, ELSEWHERE: 503})
    node.stop_agent()
    (node.state_dir / HEALTH_FILE).unlink()
    with ExitStack() as stack:
        released = stack.enter_context(old.running(wrapper=running_from(last_release)))
        old.wait_for("serving pods")
        stack.enter_context(new.running())
        new.wait_for("waiting for the running agent")
        assert HERE in {check.address.port for check in ReportFile(node.state_dir).read()[0].checks}
        old.wait_for("stopped")
        eventually(lambda: all_pass(world.outside, probes))
        with health_checked(world.outside, probes):
            new.wait_for("serving pods")
        released.kill()
        stack.enter_context(back.running(wrapper=running_from(last_release)))
        back.wait_for("serving pods")
        eventually(lambda: all_pass(world.outside, probes))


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


def test_an_older_pod_sees_its_successor_in_a_state_folder_that_was_emptied(tmp_path_factory):
    state_dir, pod_dir = tmp_path_factory.mktemp("state"), tmp_path_factory.mktemp("pod")
    old = Handover(parse_options([f"--state-dir={state_dir}"]), pod_dir, None, None)
    (state_dir / HANDOVER_FILE).unlink()
    announce = (
        "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX, 1, 2**62); input('held')"
    )
    command = [sys.executable, "-c", announce, state_dir / HANDOVER_FILE]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as newer:
        assert newer.stdout.read(4) == b"held"
        assert old.has_successor()
        newer.communicate(b"\n")
    assert not old.has_successor()
