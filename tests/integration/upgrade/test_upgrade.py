"""A roll from the last release itself to this tree, and back, under traffic."""

import json
from contextlib import closing
from functools import partial

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.host import LabError, run
from control.lab.traffic import eventually
from dataplane.cni.install import SHIM
from tests.harness.agents import PATIENCE, OtherRelease, problem, status, wait_until_healthy
from tests.harness.checkout import CHECKOUT
from tests.harness.lab.vpn import Vpn
from tests.harness.node_changes import BLOCKLIST
from tests.harness.policy.guarded import GUARDED, never_reached, relabelled, wait_for_admitted
from tests.harness.releases import ReleasedWorld, running_from
from tests.harness.steady import (
    check_both_ways,
    reached,
    steady_traffic,
    translated_paths,
    untranslated_paths,
)
from tests.harness.world import PORT, SERVICE_PORT, query

HOST_PORT = 8000
FRIEND = {"role": "friend"}
ONLY_FRIENDS = objects.network_policy(
    "friends", GUARDED, ingress=[{"from": [{"podSelector": {"matchLabels": FRIEND}}]}]
)


def addresses_of_pods(node):
    return {pod["name"]: pod["addresses"] for pod in query(node, "pods")}


def switch(world, node, tree):
    """Run the agent of `tree`, and check that it took over what the other release left."""
    pods, log = addresses_of_pods(node), node.directory / "flows"
    node.stop_agent()
    records = log.read_bytes()
    node.start_agent(wrapper=running_from(tree))
    wait_until_healthy(node)
    assert (node.cni_bin_dir / "dataplane").read_bytes() == (tree / SHIM.relative_to(CHECKOUT)).read_bytes()
    assert status(node)["backend"] == world.backends[0]
    assert addresses_of_pods(node) == pods

    added = world.pod(node)
    assert not {*added.addresses.values()} & {address for held in pods.values() for address in held}
    for family in world.families:
        assert reached(added, world.remote.address(family), protocol="tcp").source == added.address(family)
    eventually(lambda: added.name.encode() in log.read_bytes(), PATIENCE)
    assert log.read_bytes().startswith(records)
    return added


@pytest.mark.parametrize(
    ("backend", "routing"),
    [
        ("ebpf", "vxlan"),
        pytest.param("ebpf", "auto", marks=pytest.mark.long),
        pytest.param("netlink", "vxlan", marks=pytest.mark.long),
        pytest.param("netlink", "auto", marks=pytest.mark.long),
    ],
)
def test_an_upgrade_and_a_rollback_keep_connections_pods_and_policy(
    in_sandbox, backend, routing, last_release
):
    with ReleasedWorld(last_release, (backend,) * 2, f"--routing={routing}") as world:
        mappings = [{"hostPort": HOST_PORT, "containerPort": PORT, "protocol": p} for p in ("tcp", "udp")]
        world.pod(world.n1, capabilities={"portMappings": mappings})
        guarded = world.pod(world.n1, labels=GUARDED)
        world.lab.apply(relabelled(world.remote, FRIEND), ONLY_FRIENDS)
        paths = untranslated_paths(world)
        for server in (world.neighbour, world.remote):
            paths += translated_paths(world, world.service(server))
        for family in world.families:
            paths.append((world.remote, guarded.address(family), PORT))
            paths.append((world.outside, world.n1.address(family), HOST_PORT))
        paths = list(dict.fromkeys(paths))
        wait_for_admitted(world, guarded, "remote")
        for path in paths:
            reached(*path)

        with steady_traffic(paths, pause=0.05), never_reached(world.client, guarded):
            added = [switch(world, world.n1, CHECKOUT)]
            check_both_ways(world)
            added.append(switch(world, world.n2, CHECKOUT))
            # The rollback must also keep the connections that this tree has opened.
            with steady_traffic(paths, dialled=(), pause=0.05):
                switch(world, world.n1, last_release)
                check_both_ways(world)
                switch(world, world.n2, last_release)
        for pod in added:
            world.remove_pod(pod)
            assert pod.name not in addresses_of_pods(pod.node)


@pytest.mark.long
def test_the_node_stays_ready_while_the_new_agent_is_still_loading(in_sandbox, last_release, tmp_path):
    """The last release's plugin fails STATUS whenever no agent answers."""
    with Lab(nodes=1, agent_args=["--backend=ebpf"], agents=False) as lab:
        (node,) = lab.nodes
        node.start_agent(wrapper=running_from(last_release))
        node.stop_agent()
        config = json.dumps({"cniVersion": "1.1.0", "name": "dataplane", "stateDir": str(node.state_dir)})
        ask_for_status = partial(
            run, "env", "CNI_COMMAND=STATUS", node.cni_bin_dir / "dataplane", stdin=config
        )
        with pytest.raises(LabError, match="does not answer"):
            ask_for_status()
        never_loads = OtherRelease(node, tmp_path)
        never_loads.append("#error a bad release")
        node.start_agent(wrapper=never_loads.wrapper, wait=False)
        problem(node, "stay in force")
        ask_for_status()


@pytest.mark.long
def test_connections_by_a_vpn_or_under_the_operators_rules_outlive_both(backend, last_release):
    """The release masquerades on a tun link by conntrack, and takes Services past the rules."""
    with (
        ReleasedWorld(last_release, (backend,) * 2) as world,
        closing(Vpn(world.n1, "tun0", world.outside, "tun0")),
    ):
        node, far = world.n1, {4: "172.31.0.9", 6: "fd31::9"}
        node.ip(["address add 172.31.0.1/24 dev tun0", "address add fd31::1/64 dev tun0"])
        world.outside.ip(["address add 172.31.0.9/24 dev tun0", "address add fd31::9/64 dev tun0"])
        service = world.service(world.neighbour, world.remote, sessionAffinity="ClientIP")
        paths = [(world.client, address, PORT) for address in far.values()]
        paths += [(world.outside, address, SERVICE_PORT) for address in service.balancer_ips.values()]
        eventually(lambda: "tun0" in status(node)["uplinks"])
        before = [reached(*path, protocol="tcp")[:2] for path in paths]
        node.run(
            "nft",
            f"add table inet operator {{ {BLOCKLIST}; }}",
        )

        with steady_traffic(paths, dialled=(), pause=0.05):
            switch(world, node, CHECKOUT)
            assert bool(status(node)["slowPath"]) == (backend == "ebpf")
            with steady_traffic(paths[2:], pause=0.05):
                assert [reached(*path, protocol="tcp")[:2] for path in paths] == before
                switch(world, node, last_release)
        assert [reached(*path, protocol="tcp")[:2] for path in paths] == before
