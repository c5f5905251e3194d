"""Passing the limits of the tables that hold the cluster's objects."""

from concurrent.futures import ThreadPoolExecutor
from signal import SIGTERM

import pytest

from control.lab import objects
from control.lab.host import LabError
from control.lab.traffic import eventually
from dataplane.ebpf import dump
from tests.harness.agents import PATIENCE, patched_by, restart, status
from tests.harness.freezing import paused
from tests.harness.lab import crowd
from tests.harness.probes import outcome
from tests.harness.small_limits import LIMITS, applied, check_full, check_still_works, metric, told
from tests.harness.steady import reached, steady_traffic, translated_paths, untranslated_paths
from tests.harness.world import PORT, SERVICE_PORT

# An agent that takes as long to adopt its pods as one on a full node.
ADOPTING_SLOWLY = """
import time
from dataplane.cni.pods import Pods
adopt = Pods.adopt
Pods.adopt = lambda pods: (time.sleep(2), adopt(pods))
"""


def entries(node, name):
    return list(dump.entries(node.bpffs_dir, name))


@pytest.mark.long
def test_a_pod_too_many_is_refused_until_another_goes(world):
    last = world.pod(world.n1)
    with pytest.raises(LabError, match="pods is full at 6 entries; raise --limit pods"):
        world.pod(world.n1)
    assert "raise --limit pods" in world.n1.agent_log()
    assert metric(world.n1, "map_entries", map="pods") == metric(world.n1, "map_capacity", map="pods")
    assert metric(world.n1, "ipam_addresses", state="used") == 6
    check_still_works(world)
    world.remove_pod(last)
    successor = world.pod(world.n1)
    assert reached(world.remote, successor.address(6)).server == successor.name
    world.remove_pod(successor)


@pytest.mark.long
def test_pods_that_are_turned_away_from_the_socket_are_added_all_the_same(world):
    def waiting_calls():
        return int(world.n2.run("ss", "-xlH", "src", world.n2.state_dir / "cni.sock").split()[2])

    with ThreadPoolExecutor(6) as pool, paused(world.n2.agent):
        adding = [pool.submit(world.pod, world.n2) for _ in range(6)]
        eventually(lambda: waiting_calls() > LIMITS["cni_connections"], PATIENCE)
    told(world.n2, "too many CNI calls at once")
    for pod in (each.result() for each in adding):
        assert reached(world.client, pod.address(4)).server == pod.name
        world.remove_pod(pod)


@pytest.mark.long
def test_nodes_too_many_wait_and_never_displace_this_one(world):
    nodes, extra = list(crowd.nodes(14)), "192.0.2.200/32 dev lo"
    with applied(world, *nodes):
        for name in ("networks", "tunnel_peers", "unmasqueraded"):
            check_full(world.n1, name, f"--limit {name}")
        check_still_works(world)
        world.n1.ip([f"address add {extra}"])
        eventually(lambda: "192.0.2.200/32" in str(entries(world.n1, "networks")))
        world.n1.ip([f"address del {extra}"])
        world.lab.delete(*nodes[:-1])
        last = nodes[-1]["spec"]["podCIDR"]
        eventually(lambda: last in str(entries(world.n1, "networks")) and not status(world.n1)["problems"])
        world.lab.apply(*nodes)


@pytest.mark.long
def test_an_uplink_too_many(world):
    world.n1.ip(
        [
            "link add spare up type veth peer spare-end",
            "link set spare-end up",
            "address add 172.31.0.1/24 dev spare",
        ]
    )
    check_full(world.n1, "links", "--limit links")
    check_still_works(world)
    world.n1.ip(["link del spare"])


def test_service_ports_too_many_wait_for_room(world):
    hog = objects.service("hog", ["10.96.9.1"], range(1, 40), type="LoadBalancer")
    late = objects.service("late", ["10.96.9.2"], [SERVICE_PORT])
    with applied(world, late, objects.endpoint_slice("late", 4, [world.remote.address(4)], [PORT])):
        world.lab.delete(late)
        with applied(world, hog):
            check_full(world.n1, "frontends", "--max-frontends")
            world.lab.apply(late)
            assert reached(world.n2, "10.96.9.2", SERVICE_PORT).server == "remote"
            assert outcome(world.client, "10.96.9.2", SERVICE_PORT, "udp") != "remote"
            check_still_works(world)
        assert reached(world.client, "10.96.9.2", SERVICE_PORT).server == "remote"


@pytest.mark.long
def test_endpoints_too_many_leave_the_last_list_in_force(world):
    service = world.service(world.neighbour)
    crowded = objects.endpoint_slice(service.name, 4, [f"10.244.2.{n}" for n in range(100, 170)], [PORT])
    world.lab.apply(crowded)
    assert "raise --max-backends" in told(world.n1, "the BPF map backends is full at 64 entries")
    assert reached(world.client, service.ips[4], SERVICE_PORT).server == "neighbour"
    check_still_works(world)
    world.set_endpoints(service, world.remote)
    assert reached(world.client, service.ips[4], SERVICE_PORT).server == "remote"


@pytest.mark.long
def test_source_ranges_too_many_admit_nobody_else(world):
    strangers = [f"172.16.{n}.0/24" for n in range(8)]
    service = world.service(world.client, loadBalancerSourceRanges=strangers)
    check_full(world.n1, "source_ranges", "--limit source_ranges")
    assert outcome(world.outside, service.balancer_ips[4], SERVICE_PORT) == "dropped"
    check_still_works(world)
    world.edit(service, loadBalancerSourceRanges=[f"{world.outside.address(4)}/32"])
    assert reached(world.outside, service.balancer_ips[4], SERVICE_PORT).server == "client"


@pytest.mark.long
def test_dns_servers_too_many(world):
    addresses = ["10.96.0.10", "fd00:10:96::a"]
    with applied(world, objects.service("kube-dns", addresses, [53], namespace="kube-system")):
        check_full(world.n1, "dns_servers", "--limit dns_servers")
        check_still_works(world)


@pytest.mark.long
def test_a_file_too_large_holds_back_no_other(world):
    large = world.lab.manifests_dir / "large.yaml"
    large.write_text("#" * 20_001)
    told(world.n2, "raise --limit manifest_bytes=20000")
    assert metric(world.n2, "source_problems") == 1
    assert reached(world.client, world.service(world.neighbour).ips[4], SERVICE_PORT).server == "neighbour"
    large.unlink()


@pytest.mark.long
def test_an_agent_whose_pods_do_not_fit_stops_and_traffic_goes_on(world):
    with steady_traffic(untranslated_paths(world) + translated_paths(world, world.fitting), dialled=()):
        world.n1.stop_agent(SIGTERM)
        world.n1.start_agent("--limit=pods=2", wait=False)
        assert world.n1.agent.wait(PATIENCE) == 1
        assert world.n1.agent_log().endswith("the BPF map pods is full at 2 entries; raise --limit pods\n")
        restart([world.n1])


@pytest.mark.long
def test_a_new_map_of_pods_ends_no_flow_while_it_is_being_filled(world):
    with steady_traffic(translated_paths(world, world.fitting), dialled=()):
        world.n1.stop_agent(SIGTERM)
        world.n1.start_agent("--limit=pods=8", wrapper=patched_by(ADOPTING_SLOWLY))
        restart([world.n1])


@pytest.mark.long
def test_service_addresses_in_the_nodes_subnet_too_many_are_named(world):
    service = world.service(world.remote, type="NodePort", externalIPs=["192.168.77.200", "192.168.77.201"])
    told(world.n1, "raise --limit on_link_frontends=2")
    assert reached(world.n1, "192.168.77.200", SERVICE_PORT).server == "remote"
    world.edit(service, externalIPs=["192.168.77.201"])
    assert reached(world.n1, "192.168.77.201", SERVICE_PORT).server == "remote"


@pytest.mark.long
def test_routes_with_another_source_too_many_are_named(world):
    routes = [
        f"{network} via {world.outside.address(4)} src 192.168.77.99"
        for network in ("198.18.0.0/24", "198.19.0.0/24")
    ]
    world.n1.ip(["address add 192.168.77.99 dev lo", *(f"route add {route}" for route in routes)])
    try:
        check_full(world.n1, "route_sources", "--limit route_sources")
    finally:
        world.n1.ip(["address del 192.168.77.99/32 dev lo"])  # its routes go with it
