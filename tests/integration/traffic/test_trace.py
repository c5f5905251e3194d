"""`dpctl trace`, held against what becomes of real traffic."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from control.dpctl.client import ask_agent
from control.lab.traffic import ask
from dataplane.addresses import parse_address, with_port
from dataplane.ebpf.maps import Map
from dataplane.errors import DataplaneError
from tests.harness.probes import outcome, servers, steps, trace
from tests.harness.world import PORT, is_address_of, query

OUTCOMES = {"rejected": "refused", "dropped": "dropped"}


def source_for(client, address):
    """A node has several addresses, and its routes pick one."""
    with client.socket(parse_address(address).version, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return probe.getsockname()[0]


def frontends(world, service, family):
    yield from ((ips[family], 80) for ips in (service.ips, service.external_ips, service.balancer_ips))
    yield from ((node.address(family), service.node_port) for node in (world.n1, world.n2))


def clients(world):
    return world.client, world.n1, world.outside, world.remote, world.n2


def check(world, server, client, address, port, protocol="tcp"):
    """Ask n1, whichever nodes the connection crosses, then make the connection. Returns the verdict."""
    found = trace(world.n1, source_for(client, address), address, port, protocol)
    explanation = "\n".join([f"{client} to {address} {port}", *map(str, found["steps"])])
    if found["verdict"] == "forwarded":
        answer, last = ask(client, address, port, protocol), found["steps"][-1]
        reached = address if server is world.outside else server.address(parse_address(address).version)
        assert answer.server == server.name, explanation
        assert last["destination"] == with_port(parse_address(reached), PORT), explanation
        if client is server is world.remote and world.backends[0] != world.backends[1]:
            # Each backend lends a hairpin another address, and n1 cannot know which one n2 runs.
            assert is_address_of(world.n2, last["source"]) == is_address_of(world.n2, answer.source), (
                explanation
            )
        else:
            assert last["source"] == answer.source, explanation
    else:
        patience = {"timeout": 5} if found["verdict"] == "rejected" else {}
        assert outcome(client, address, port, protocol, **patience) == OUTCOMES[found["verdict"]], explanation
    return found["reason"] or found["verdict"]


def check_service(world, family, server, service):
    """At once, since each drop takes a while to show."""
    cases = [
        (client, *frontend) for client in clients(world) for frontend in frontends(world, service, family)
    ]
    protocol = {4: "tcp", 6: "udp"}[family]
    with ThreadPoolExecutor(len(cases)) as pool:
        return set(pool.map(lambda case: check(world, server, *case, protocol), cases))


def test_without_a_service(world, family):
    for client in (world.client, world.n1, world.remote, world.n2):
        for server in (world.client, world.neighbour, world.remote, world.third, world.n1, world.n2):
            assert check(world, server, client, server.address(family), PORT) == "forwarded"
        assert check(world, world.outside, client, world.internet[family], PORT) == "forwarded"


@pytest.mark.parametrize("server", ["client", "remote", "n1", "n2"])
def test_every_client_at_every_address(world, family, server):
    server = getattr(world, server)
    assert check_service(world, family, server, world.service(server)) == {"forwarded"}


def test_local_policies(world, family):
    service = world.service(world.remote, externalTrafficPolicy="Local", internalTrafficPolicy="Local")
    assert check_service(world, family, world.remote, service) == {"forwarded", "no_local_endpoint"}


def test_an_empty_service(world, family):
    assert check_service(world, family, None, world.service()) == {"no_endpoint"}


def test_source_ranges(world, family):
    service = world.service(world.third, loadBalancerSourceRanges=[world.n1.pod_cidr(family)])
    assert check_service(world, family, world.third, service) == {"forwarded", "source_range"}


def test_the_node_at_localhost(world):
    for server in (world.client, world.remote):
        assert check(world, server, world.n1, "127.0.0.1", world.service(server).node_port) == "forwarded"


def test_an_unassigned_address_of_this_node(world):
    unassigned = world.n1.pod_cidr(6).replace("/64", "dead")
    found = trace(world.n1, "default/client", unassigned, PORT)
    assert (found["verdict"], found["reason"]) == ("rejected", "no_route")
    with pytest.raises(OSError, match=r"unreachable|No route"):
        ask(world.client, unassigned, PORT)


def test_the_candidates_are_those_that_answer(world):
    pods = (world.neighbour, world.remote, world.third)
    service = world.service(*pods, externalTrafficPolicy="Local")
    names = {f"{pod.address(4)}:{PORT}": pod.name for pod in pods}
    for client in (world.client, world.outside):
        (step,) = steps(trace(world.n1, client.address(4), service.balancer_ips[4], 80), "backend")
        listed = {names[each] for each in (step["backend"], *step["others"])}
        assert listed == servers(client, service.balancer_ips[4], 80)


def test_steps_say_who_vouches_for_them(world):
    on_ebpf = world.backends[0] == "ebpf"
    leaving = trace(world.n1, "default/client", world.internet[4], PORT)["steps"]
    assert [(step["step"], step["computed"], step["hook"]) for step in leaving] == [
        ("service", not on_ebpf, "from_pod" if on_ebpf else None),
        ("masquerade", not on_ebpf, "to_uplink" if on_ebpf else None),
        ("route", False, None),
        ("deliver", True, None),
    ]
    assert f"via {leaving[2]['nextHop']} dev {leaving[2]['link']} " in world.n1.run(
        "ip", "route", "get", world.internet[4]
    )
    elsewhere = trace(world.n1, "default/client", world.n2.address(4), world.service(world.third).node_port)
    assert [(step["node"], step["computed"]) for step in steps(elsewhere, "backend")] == [("n2", True)]


@pytest.mark.parametrize("running_world", ["ebpf"], indirect=True)
def test_ebpf_tells_what_its_maps_hold(world):
    service, decoy = world.service(world.remote), world.service(world.neighbour)
    key, other = ({"address": parse_address(s.ips[4]), "port": 80, "protocol": 6} for s in (service, decoy))
    with closing(Map(world.n1.bpffs_dir, "frontends")) as frontends:
        frontends.put(key, frontends.get(other))
    assert check(world, world.neighbour, world.client, service.ips[4], 80) == "forwarded"
    (step,) = steps(trace(world.n1, "default/client", f"default/{service.name}", 80), "backend")
    assert (step["backend"], step["others"]) == (f"{world.neighbour.address(4)}:{PORT}", [])


@pytest.mark.parametrize("running_world", ["ebpf"], indirect=True)
def test_ebpf_foretells_an_outsiders_backend(world):
    pods = {pod.name: pod for pod in (world.neighbour, world.remote, world.third)}
    address = world.service(*pods.values()).balancer_ips[4]
    for port in range(20000, 20008):
        (step,) = steps(trace(world.n1, world.outside.address(4), address, 80, source_port=port), "backend")
        server = ask(world.outside, address, 80, source_port=port).server
        assert step["backend"] == f"{pods[server].address(4)}:{PORT}"


@pytest.mark.parametrize("running_world", ["ebpf"], indirect=True)
def test_the_command(world):
    service, empty = world.service(world.remote), world.service()
    done = world.n1.dpctl("trace", "default/client", f"default/{service.name}:80", "--family", "ipv6")
    assert done.returncode == 0, done.stderr
    assert f"[{world.remote.address(6)}]:{PORT} (pod default/remote)" in done.stdout
    assert done.stdout.endswith("Verdict: forwarded\n")
    done = world.n1.dpctl("trace", f"default/{service.name}", f"[{empty.ips[6]}]:80", "--protocol", "udp")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Verdict: rejected (no_endpoint)")
    for destination in ("default/web", "fd00::1:80", "we b:80", "10.0.0.1:0"):
        done = world.n1.dpctl("trace", "default/client", destination)
        assert (done.returncode, "DESTINATION:PORT" in done.stderr.splitlines()[-1]) == (2, True)


@pytest.mark.parametrize("running_world", ["ebpf"], indirect=True)
def test_bad_ends_are_explained(world):
    name = f"default/{world.service().name}"
    for source, destination, port, complaint in [
        ("default/nobody", name, 80, "knows no pod default/nobody"),
        ("default/client", name, 81, "has no port 81/TCP; it has 80/TCP \\(tcp\\), 80/UDP"),
        (name, "default/client", 80, "no usable endpoint"),
        ("10.244.1.250", name, 80, "no pod of this agent has the address"),
        (world.client.address(4), world.remote.address(6), 80, "share no address family"),
        ("default/client", "127.0.0.1", 80, "only this node's own addresses"),
        ("default/client", "224.0.0.1", 80, "cannot be an end"),
        ("default/client", name, 0, "port"),
    ]:
        with pytest.raises(DataplaneError, match=complaint):
            trace(world.n1, source, destination, port)
    with pytest.raises(DataplaneError, match="bad arguments"):
        ask_agent(world.n1.state_dir, "status", verbose=True)
    assert query(world.n1, "status")["ready"]
