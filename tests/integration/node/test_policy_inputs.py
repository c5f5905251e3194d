"""How the agent turns objects and CNI calls into policy that is in force."""

import socket
from contextlib import ExitStack
from signal import SIGKILL

import pytest

from control.lab import objects
from control.lab.pod import Pod
from control.lab.traffic import EchoServer, ask, eventually
from tests.harness.agents import PATIENCE, problem, restart, status, wait_until_healthy
from tests.harness.policy.guarded import (
    FROM_FRIENDS,
    GUARDED,
    ONLY_FRIENDS,
    admitted,
    relabelled,
    wait_for_admitted,
)
from tests.harness.probes import outcome
from tests.harness.world import PORT, query

pytestmark = pytest.mark.long


@pytest.fixture
def afterwards():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def publish(world, afterwards):
    def apply(*manifests):
        afterwards.callback(world.lab.delete, *manifests)
        world.lab.apply(*manifests)
        world.settle()

    yield apply
    afterwards.close()


@pytest.fixture
def guarded(world, publish, afterwards):
    """A pod on n1 that only `remote` may reach."""
    pod = world.pod(world.n1, labels=GUARDED)
    afterwards.callback(world.remove_pod, pod)
    afterwards.callback(world.lab.apply, world.remote.manifest())
    world.lab.apply(relabelled(world.remote, {"role": "friend"}))
    publish(ONLY_FRIENDS)
    return pod


def answer_to_add(node):
    """Without the shim, which would keep asking."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(node.state_dir / "cni.sock"))
        connection.sendall(b"CNI_COMMAND=ADD\0CNI_CONTAINERID=abc\0CNI_IFNAME=eth0\0CNI_NETNS=/none\0\0")
        connection.sendall(b'{"cniVersion": "1.0.0", "name": "dataplane"}')
        connection.shutdown(socket.SHUT_WR)
        return connection.makefile().read()


def test_a_policy_is_enforced_listed_and_lifted(world, guarded):
    wait_for_admitted(world, guarded, "remote")
    assert world.n1.dpctl_json("status")["networkPolicy"] == "enforce"
    [listed] = world.n1.dpctl_json("policies", "--pod", f"default/{guarded.name}")
    assert (listed["interface"], listed["programmed"], listed["egress"]) == ("eth0", True, [])
    assert listed["ingress"][1] == {
        "tier": "NetworkPolicy",
        "policy": "NetworkPolicy default/friends",
        "rule": "ingress[0]",
        "action": "allow",
        "peers": ["pods {role=friend} in default"],
        "ports": [{"protocol": "TCP", "first": PORT, "last": PORT}],
    }
    rows = [" ".join(line.split()) for line in world.n1.dpctl("policies").stdout.splitlines()]
    assert "default client eth0 yes - - allow any any" in rows
    assert (
        f"default {guarded.name} eth0 yes NetworkPolicy default/friends ingress isolation deny any any"
        in rows
    )
    assert world.n1.dpctl_json("doctor")["findings"] == []
    world.lab.delete(ONLY_FRIENDS)
    wait_for_admitted(world, guarded, "client", "remote")


def test_a_pod_is_closed_until_its_own_object_comes(world, guarded, afterwards):
    pod = Pod("late", world.lab.topology.namespace_for("late"), world.n1, "default", {})
    afterwards.callback(pod.destroy)
    former = objects.pod("late", "n1", ["10.244.1.250"])
    former["metadata"]["uid"] = "of-an-earlier-pod"
    afterwards.callback(world.lab.delete, former)
    world.lab.apply(former)
    world.settle()
    pod.cni_add()
    afterwards.callback(pod.cni_del)
    afterwards.enter_context(EchoServer(pod, PORT))
    assert admitted(world, pod) == set()
    own = {**pod.manifest(), "status": {"phase": "Pending"}}
    own["metadata"]["uid"] = pod.uid
    world.lab.apply(own)
    wait_for_admitted(world, pod, "client", "remote")


def test_until_it_has_read_the_policies_a_new_agent_changes_none_and_adds_no_pod(world, guarded, afterwards):
    world.n1.stop_agent(SIGKILL)
    broken = world.lab.manifests_dir / "broken.yaml"
    afterwards.callback(broken.unlink, missing_ok=True)
    broken.write_text("kind: [")
    world.lab.delete(ONLY_FRIENDS)
    restart([world.n1], wait=False)
    problem(world.n1, "nothing is applied")
    assert not status(world.n1)["ready"]
    assert "policies yet; try again later" in eventually(lambda: answer_to_add(world.n1), PATIENCE)
    assert "has not read the cluster's policies" in world.n1.dpctl("policies").stderr
    assert outcome(world.client, guarded.address(4), PORT) == "dropped"
    broken.unlink()
    wait_until_healthy(world.n1)
    wait_for_admitted(world, guarded, "client", "remote")


def test_a_pod_that_outlives_its_object_keeps_its_labels_across_restarts(world, guarded):
    world.n1.stop_agent(SIGKILL)
    world.lab.delete(guarded.manifest())
    for _ in range(2):
        restart([world.n1])
        assert admitted(world, guarded) == {"remote"}


def test_off_removes_what_was_in_force(world, guarded):
    restart([world.n1], "--network-policy=off")
    wait_for_admitted(world, guarded, "client", "remote")
    assert {(each["programmed"], len(each["ingress"])) for each in query(world.n1, "policies")} == {(True, 0)}


def test_a_faulty_policy_is_reported_and_allows_nothing(world, guarded, publish):
    publish(objects.network_policy("friends", GUARDED, ingress=[{"form": FROM_FRIENDS[0]["from"]}]))
    assert "unknown field `form`" in problem(world.n1, "NetworkPolicy default/friends: spec.ingress[0]")
    assert admitted(world, guarded) == set()
    assert ask(world.n1, guarded.address(4), PORT).server == guarded.name
