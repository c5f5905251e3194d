"""An agent's death, restart or upgrade costs no traffic."""

from signal import SIGKILL

import pytest

from control.lab import objects
from control.lab.traffic import EchoServer, ask
from control.leftovers import withdraw_frontends
from dataplane.addresses import parse_address
from dataplane.state import FrontendKey, Protocol
from tests.harness.agents import PATIENCE, OtherRelease, http_get, is_running, paths, problem, restart, status
from tests.harness.node_contents import filters, routes, snapshot, tables, writes_heard
from tests.harness.probes import outcome
from tests.harness.steady import all_traffic, check_basics
from tests.harness.world import PORT, SERVICE_PORT, query


def programmed(node):
    """Handles show whether a rule was written again, and the dumps show the ids of backends."""
    if status(node)["backend"] == "ebpf":
        return [node.dpctl_json("map", "dump", name) for name in ("frontends", "networks")]
    return sorted(query(node, "services"), key=str)


def test_a_restart_or_kill_loses_no_packet_and_changes_nothing(world):
    with all_traffic(world):
        before = snapshot(world.n1), programmed(world.n1)
        with writes_heard(world.n1) as heard:
            assert world.n1.stop_agent() == 0
            restart(world.nodes)
            restart(world.nodes, signal=SIGKILL)
        assert heard == []
        assert (snapshot(world.n1), programmed(world.n1)) == before


@pytest.mark.long
def test_what_changed_while_the_agent_was_down_is_caught_up_on(world):
    gone, moved = world.service(world.neighbour), world.service(world.neighbour)
    stranger = objects.node("stranger", ["192.168.77.50"], ["10.244.50.0/24"])
    world.lab.apply(stranger)
    world.settle()
    world.n1.stop_agent(SIGKILL)
    world.lab.delete(gone.manifest, stranger)
    world.set_endpoints(moved, world.remote)
    assert ask(world.client, gone.ips[4], SERVICE_PORT).server == "neighbour"
    world.n1.start_agent()
    assert {ask(world.client, ip, SERVICE_PORT).server for ip in moved.ips.values()} == {"remote"}
    assert not [entry for entry in query(world.n1, "services") if entry["address"] in gone.ips.values()]
    assert paths(world.n1) == {"n2": {"vxlan"}}
    left = str(snapshot(world.n1))
    assert "10.244.50." not in left and "192.168.77.50" not in left


@pytest.mark.long
def test_an_upgrade_loses_no_packet_and_one_that_does_not_compile_is_not_ready(world, backend, tmp_path):
    if backend != "ebpf":
        pytest.skip("only the eBPF backend compiles")
    node, release = world.n1, OtherRelease(world.n1, tmp_path)
    with all_traffic(world):
        old_filters, old_routes = filters(node), routes(node)
        release.append("#error a bad release")
        restart([node], "--backend=auto", wrapper=release.wrapper, wait=False)
        assert "a bad release" in problem(node, "stay in force")
        assert http_get(node, "/readyz")[0] == 503 and "a bad release" in http_get(node, "/readyz")[1]
        assert http_get(node, "/livez")[0] == 200 and is_running(node)
        assert (status(node)["backend"], status(node)["fallbackReason"]) == ("ebpf", None)
        assert (filters(node), routes(node), tables(node)) == (old_filters, old_routes, [])

        release.append("// a good release")
        node.wait_until_ready(PATIENCE)
        new_filters = filters(node)
        assert new_filters.keys() == old_filters.keys()
        assert not new_filters.items() & old_filters.items()
        assert len(list((node.bpffs_dir / "programs").iterdir())) == 1
    check_basics(world)


@pytest.mark.long
def test_the_api_servers_service_keeps_its_endpoints_across_a_restart(world):
    """Else an agent that reaches the server through it would never hear that the server is back."""
    service = objects.service("kubernetes", ["10.96.0.1"], [443])
    endpoints = objects.endpoint_slice("kubernetes", 4, [world.outside.address(4)], [PORT])
    world.lab.apply(service, endpoints)
    world.settle()
    for gone in (endpoints, service):
        world.n1.stop_agent(SIGKILL)
        world.lab.delete(gone)
        world.n1.start_agent()
        assert ask(world.n1, "10.96.0.1", 443).server == "outside"


@pytest.mark.long
def test_a_frontend_can_be_withdrawn_from_a_datapath_that_no_agent_has_opened(world):
    """In the node's own subnet, as the API server often is."""
    addresses, port = list(world.outside.addresses.values()), 6443
    world.service(ports=objects.tcp_and_udp(port), externalIPs=addresses)
    world.n1.stop_agent()
    keys = {FrontendKey(parse_address(address), port, Protocol.TCP) for address in addresses}
    with EchoServer(world.outside, port):
        assert {outcome(world.n1, address, port) for address in addresses} == {"refused"}
        with world.n1.entered():
            assert withdraw_frontends(keys, world.n1.bpffs_dir) == keys
        assert {outcome(world.n1, address, port, timeout=10) for address in addresses} == {"outside"}


@pytest.mark.long
def test_the_older_service_keeps_its_external_ip_also_across_a_restart(world):
    older = world.service(world.neighbour)
    older.manifest["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
    world.edit(older)
    addresses = list(older.external_ips.values())
    newer = objects.service("a", ["10.96.7.7", "fd00:10:96::777"], [SERVICE_PORT], externalIPs=addresses)
    newer["metadata"]["creationTimestamp"] = "2026-02-01T00:00:00Z"
    world.lab.apply(newer)
    problem(world.n2, "and not to default/a")
    restart([world.n1])
    served = {
        outcome(client, ip, SERVICE_PORT, timeout=10)
        for client in (world.outside, world.remote)
        for ip in addresses
    }
    world.lab.delete(newer)
    assert served == {"neighbour"}
