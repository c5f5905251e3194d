"""What load balancers hear. What must be like kube-proxy is tested against kube-proxy too."""

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from tests.harness.load_balancer import HEALTHZ_PORT, checked_service, get
from tests.harness.services.worlds import Stage, in_stages
from tests.harness.world import endpoint, query

pytestmark = pytest.mark.long

like_kube_proxy = in_stages(Stage.KUBE_PROXY_ALONE, Stage.AGENT_ALONE)


def is_closed(host, address, port):
    try:
        get(host, address, port)
    except ConnectionRefusedError:
        return True
    return False


@like_kube_proxy
def test_the_health_check_node_port_counts_local_ready_endpoints(world):
    draining = endpoint(world.remote, ready=False, serving=True, terminating=True)
    service, port = checked_service(world, world.client, world.neighbour, draining)
    for node, count, expected in ((world.n1, 2, 200), (world.n2, 0, 503)):
        for address in node.addresses.values():
            status, headers, body = get(world.outside, address, port, "/any/path")
            assert status == expected
            assert (headers["X-Load-Balancing-Endpoint-Weight"], headers["Content-Type"]) == (
                str(count),
                "application/json",
            )
            assert body == {
                "service": {"namespace": "default", "name": service.name},
                "localEndpoints": count,
                "serviceProxyHealthy": True,
            }

    world.withdraw_services()
    world.settle()
    world.finish_sync()
    assert all(is_closed(world.outside, address, port) for address in world.n1.addresses.values())


@in_stages(Stage.AGENT_ALONE)
def test_each_family_answers_for_its_own_endpoints(world):
    service, port = checked_service(world, world.client)
    world.publish(objects.endpoint_slice(service.name, 6, [], []))
    assert [get(world.outside, world.n1.address(family), port)[0] for family in (4, 6)] == [200, 503]


@like_kube_proxy
def test_a_node_that_is_about_to_go_fails_only_healthz(world):
    def statuses():
        return [
            get(world.outside, a, HEALTHZ_PORT, path)[0]
            for a in world.n2.addresses.values()
            for path in ("/healthz", "/livez")
        ]

    def set_taints(*taints):
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "n2"}, "spec": {"taints": taints}}
        world.lab.control_plane.request("PATCH", "/api/v1/nodes/n2?fieldManager=autoscaler&force=true", node)

    assert statuses() == [200] * 4
    _, _, body = get(world.outside, world.n2.address(4), HEALTHZ_PORT)
    assert body.keys() >= {"lastUpdated", "currentTime"} and body["healthy"] is body["nodeEligible"] is True
    set_taints({"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"})
    try:
        eventually(lambda: statuses() == [503, 200] * 2)
    finally:
        set_taints()
    eventually(lambda: statuses() == [200] * 4)


@in_stages(Stage.NO_SERVICES)
def test_without_services_the_agent_leaves_the_ports_to_kube_proxy(world):
    _, port = checked_service(world, world.client)
    sockets = world.n1.run("ss", "--listening", "--tcp", "--numeric", "--processes").splitlines()
    holders = [line for line in sockets if f":{port} " in line or f":{HEALTHZ_PORT} " in line]
    assert len(holders) >= 2 and all('"kube-proxy"' in line for line in holders)
    assert query(world.n1, "status")["problems"] == []


@in_stages(Stage.AGENT_ALONE)
def test_the_flags_choose_the_addresses(world):
    node = world.n2
    _, port = checked_service(world, world.remote)
    assert get(node, "127.0.0.1", port)[0] == 200
    node.stop_agent()
    try:
        node.start_agent("--nodeport-addresses=primary", "--healthz-bind-address=127.0.0.1:10300")
        assert [get(world.outside, address, port)[0] for address in node.addresses.values()] == [200, 200]
        assert get(node, "127.0.0.1", 10300)[0] == 200
        assert is_closed(node, "127.0.0.1", port) and is_closed(node, "127.0.0.1", HEALTHZ_PORT)
    finally:
        node.stop_agent()
        node.start_agent()
