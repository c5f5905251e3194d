"""Real agents whose state folder is damaged, emptied or full, or whose Node has other pod CIDRs."""

import shutil
from contextlib import ExitStack, contextmanager
from ipaddress import ip_address, ip_network
from signal import SIGKILL

import pytest

from control.lab import objects
from control.lab.host import run
from control.lab.traffic import ask, eventually
from dataplane.node.veth import veth_name
from tests.harness.agents import PATIENCE, problem, restart, status, wait_until_healthy
from tests.harness.doctor import problems
from tests.harness.lost_state import HOST_PORT, OTHER_CIDRS, RUNTIME_CONFIG, described, full
from tests.harness.policy.guarded import GUARDED, ONLY_FRIENDS, never_reached, relabelled, wait_for_admitted
from tests.harness.probes import outcome
from tests.harness.steady import steady_traffic
from tests.harness.world import PORT, SERVICE_PORT, query

pytestmark = pytest.mark.long


@contextmanager
def guarded_pod(world):
    """On n1, with a host port and a limit. Only `remote` may reach it."""
    with ExitStack() as afterwards:
        pod = world.pod(world.n1, labels=GUARDED, capabilities=RUNTIME_CONFIG)
        afterwards.callback(world.remove_pod, pod)
        afterwards.callback(world.lab.apply, world.remote.manifest())
        afterwards.callback(world.lab.delete, ONLY_FRIENDS)
        world.lab.apply(described(pod), relabelled(world.remote, {"role": "friend"}), ONLY_FRIENDS)
        wait_for_admitted(world, pod, "remote")
        yield pod


@pytest.fixture
def guarded(world):
    with guarded_pod(world) as pod:
        yield pod


def paths_to(world, pod):
    own = [(world.remote, address, PORT) for address in pod.addresses.values()]
    return own + [(world.n1, address, HOST_PORT) for address in world.n1.addresses.values()]


def test_a_restart_without_the_state_loses_no_packet_and_opens_nothing(world, guarded):
    node, before = world.n1, query(world.n1, "pods")
    with steady_traffic(paths_to(world, guarded), ["tcp"], ["tcp"]), never_reached(world.client, guarded):
        node.stop_agent(SIGKILL)
        shutil.rmtree(node.state_dir)
        (finding,) = problems(node, "pods")
        assert "is missing or damaged" in finding
        assert guarded.name in finding
        node.start_agent()
        wait_for_admitted(world, guarded, "remote")
    assert query(node, "pods") == before
    assert problems(node, "agent", "state", "pods") == []


def test_a_running_agent_outlives_its_state_folder(world, guarded):
    node, before = world.n1, query(world.n1, "pods")
    with steady_traffic(paths_to(world, guarded), ["tcp"], ["tcp"]), never_reached(world.client, guarded):
        shutil.rmtree(node.state_dir.rename(node.directory / "removed"))
        wait_until_healthy(node)
        assert query(node, "pods") == before
        world.remove_pod(world.pod(node))


def test_a_pod_without_an_alias_is_closed_until_its_pod_object_names_it(world, guarded):
    node = world.n1
    with never_reached(world.client, guarded):
        node.stop_agent()
        (node.state_dir / "ipam.json").unlink()
        node.run("ip", "link", "set", veth_name(guarded.container_id, "eth0"), "alias", "")
        world.lab.delete(guarded.manifest())
        node.start_agent()
        assert guarded.address(4) in problem(node, "every policy counts against them")
        assert "was lost" in problems(node, "agent")[0]
        wait_for_admitted(world, guarded)
        world.lab.apply(described(guarded))
        wait_for_admitted(world, guarded, "remote")
    wait_until_healthy(node)
    assert {outcome(*path, timeout=10) for path in paths_to(world, guarded)} == {guarded.name}


def test_pods_start_on_a_full_folder_and_outlive_a_kill(world):
    node = world.n1
    node.stop_agent()
    run("mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", node.state_dir)
    try:
        with ExitStack() as stack:
            with full(node.state_dir):
                node.start_agent()
                pod = stack.enter_context(guarded_pod(world))
                assert "No space left" in problem(node, "ipam.json")
                assert any("ipam.json" in line for line in problems(node, "agent"))
                restart([node], signal=SIGKILL)
                wait_for_admitted(world, pod, "remote")
                assert {outcome(*path, timeout=10) for path in paths_to(world, pod)} == {pod.name}
            wait_until_healthy(node)
            assert pod.container_id in (node.state_dir / "ipam.json").read_text()
    finally:
        node.stop_agent()
        run("umount", node.state_dir)


def test_pods_of_a_node_with_other_cidrs_reach_everything_and_are_reported(world, guarded):
    node, client, service = world.n1, world.client, world.service(world.remote)
    targets = [
        target
        for family in world.families
        for target in (
            (world.remote.address(family), PORT),
            (service.ips[family], SERVICE_PORT),
            (world.internet[family], PORT),
        )
    ]

    def reaches_everything():
        return all(ask(client, *target, timeout=1) for target in targets)

    world.lab.apply(objects.node(node.name, list(node.addresses.values()), OTHER_CIDRS))
    assert "default/client" in problem(node, "other nodes cannot reach them")
    assert "no longer has" in problems(node, "agent")[0]
    eventually(reaches_everything, PATIENCE)
    assert ip_address(ask(client, *targets[0]).source) in ip_network(OTHER_CIDRS[0])
    for address in client.addresses.values():  # as the kubelet's probes do
        assert ask(node, address, PORT).server == client.name
    for address in node.addresses.values():
        assert ask(node, address, HOST_PORT).server == guarded.name
        assert outcome(world.outside, address, HOST_PORT) == "dropped"

    world.lab.apply(node.manifest())
    wait_until_healthy(node)
    eventually(reaches_everything, PATIENCE)
    for address in client.addresses.values():
        assert ask(world.remote, address, PORT).server == client.name
    assert status(node)["podCIDRs"] == [node.pod_cidr(4), node.pod_cidr(6)]
