"""With a real API server, a node of each backend, and pods that the last release made."""

from contextlib import ExitStack

import pytest

from control.lab import objects
from control.lab.traffic import ask, eventually
from tests.harness.agents import PATIENCE, problem, restart, status, wait_until_healthy
from tests.harness.lab.api_lab import ApiLab
from tests.harness.lost_state import HOST_PORT, OTHER_CIDRS, RUNTIME_CONFIG, described
from tests.harness.policy.guarded import GUARDED, ONLY_FRIENDS, never_reached, relabelled, wait_for_admitted
from tests.harness.releases import ReleasedWorld, running_from
from tests.harness.steady import steady_traffic
from tests.harness.world import PORT, query

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def cluster(kubernetes, last_release):
    with ReleasedWorld(last_release, ("ebpf", "netlink"), lab_type=ApiLab) as world:
        world.release = running_from(last_release)
        world.guarded = [world.pod(node, labels=GUARDED, capabilities=RUNTIME_CONFIG) for node in world.nodes]
        yield world


def without_containers(node):
    return [{**pod, "containerID": None} for pod in query(node, "pods")]


def test_the_last_releases_pods_are_rebuilt_while_the_api_server_is_down(cluster):
    lab = cluster.lab
    lab.delete(*(pod.manifest() for pod in cluster.guarded))  # a Pod's ports cannot be edited
    lab.apply(*map(described, cluster.guarded), relabelled(cluster.remote, {"role": "friend"}), ONLY_FRIENDS)
    before = list(map(without_containers, cluster.nodes))
    paths = [(cluster.remote, address, PORT) for pod in cluster.guarded for address in pod.addresses.values()]
    with ExitStack() as stack:
        for pod in cluster.guarded:
            wait_for_admitted(cluster, pod, "remote")
            stack.enter_context(never_reached(cluster.client, pod))
        stack.enter_context(steady_traffic(paths, ["tcp"], ["tcp"]))
        lab.control_plane.stop_api_server()
        for node in cluster.nodes:
            node.stop_agent()
            (node.state_dir / "ipam.json").unlink()
            node.start_agent(wait=False)
        for node in cluster.nodes:
            problem(node, "was lost")
            assert not status(node)["ready"]
        lab.control_plane.start_api_server()
        for node in cluster.nodes:
            wait_until_healthy(node)
        assert list(map(without_containers, cluster.nodes)) == before

    def check(pod):
        wait_for_admitted(cluster, pod, "remote")
        for address in pod.node.addresses.values():
            assert ask(pod.node, address, HOST_PORT).server == pod.name

    restart([cluster.n2], wrapper=cluster.release)  # a rollback reads what was rebuilt
    check(cluster.guarded[1])
    restart([cluster.n2])
    for pod in cluster.guarded:
        check(pod)
        cluster.remove_pod(pod)
        assert pod.name not in [each["name"] for each in query(pod.node, "pods")]


def test_nodes_that_trade_their_cidrs_have_their_controllers_pods_deleted(cluster):
    """n1 gets a new one, and n2 gets n1's."""
    lab, server = cluster.lab, cluster.lab.control_plane
    restart([node for node in cluster.nodes if "env" in node.agent.args])
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "owner", "namespace": "default"}}
    lab.apply(owner)
    reference = {"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "controller": True}
    reference["uid"] = server.get(owner)["metadata"]["uid"]
    controlled = [cluster.pod(node).manifest() for node in cluster.nodes]
    for manifest in controlled:
        manifest["metadata"]["ownerReferences"] = [reference]
    lab.apply(*controlled)
    taken_over = cluster.n1.manifest()["spec"]["podCIDRs"]
    for node, cidrs in zip(cluster.nodes, (OTHER_CIDRS, taken_over), strict=True):
        lab.delete(node.manifest())
        lab.apply(objects.node(node.name, list(node.addresses.values()), cidrs))
    for manifest in controlled:
        eventually(
            lambda manifest=manifest: "deletionTimestamp" in server.get(manifest)["metadata"], PATIENCE
        )
    assert "default/client" in problem(cluster.n1, "other nodes cannot reach them")
    assert "deletionTimestamp" not in server.get(cluster.client.manifest())["metadata"]

    def each_address_has_one_holder():
        held = [each for node in cluster.nodes for pod in query(node, "pods") for each in pod["addresses"]]
        return len(held) == len(set(held))

    fresh = cluster.pod(cluster.n2)
    eventually(each_address_has_one_holder, PATIENCE)
    for address in fresh.addresses.values():
        for client in (cluster.client, cluster.remote):
            answer = eventually(lambda c=client, a=address: ask(c, a, PORT, timeout=1), PATIENCE)
            assert answer.server == fresh.name
