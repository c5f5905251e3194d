"""What someone removes comes back, and what is someone else's stays."""

import socket
import struct
import time
from contextlib import ExitStack
from ipaddress import ip_address, ip_network

import pytest

from control.agent.reconciler import SETTLE_SECONDS
from control.lab import objects
from control.lab.traffic import Answer, Connection, eventually
from tests.harness.agents import (
    PATIENCE,
    passes_once_quiet,
    paths,
    problem,
    restart,
    wait_for_paths,
    wait_until_healthy,
)
from tests.harness.freezing import paused
from tests.harness.node_contents import filters, listed, neighbours, routes, snapshot, tables
from tests.harness.probes import SILENCE, nft_table
from tests.harness.steady import check_basics, reached
from tests.harness.world import PORT, SERVICE_PORT, query

pytestmark = pytest.mark.long

PACKET_TOO_BIG = 2
PASS_EVERYTHING_ON = ("bpf", "bytecode", "1,6 0 0 0")  # a classic filter that matches nothing


def link_of(pod):
    return next(entry["link"] for entry in query(pod.node, "pods") if entry["name"] == pod.name)


def comes_back(node, look, *commands):
    before = look(node)
    for command in commands:
        node.run("sh", "-ec", command)

        def is_back():
            assert look(node) == before, command  # noqa: B023
            return True

        eventually(is_back)


def begin_dialling(stack, client, address, port):
    stream = stack.enter_context(client.socket(ip_address(address).version, socket.SOCK_STREAM))
    stream.setblocking(False)
    stream.connect_ex((address, port))
    return stream


def tunnel_of(node):
    return listed(node, "ip", "-d", "link", "show", "dptunnel")[0]


def make_tunnel_anew(node):
    """Do what a repair does before it tells the backend: the same link and entries, under a new index."""
    link, addresses = tunnel_of(node), listed(node, "ip", "address", "show", "dptunnel")[0]["addr_info"]
    vxlan = "id {id} local {local} dstport {port} nolearning udpcsum".format(**link["linkinfo"]["info_data"])
    own_routes = [line for line in routes(node) if "dptunnel" in line and "proto 219" in line]
    entries = [line for line in neighbours(node) if "dptunnel" in line]
    node.ip(
        [
            "link del dptunnel",
            f"link add dptunnel up address {link['address']} mtu {link['mtu']} type vxlan {vxlan}",
            *(
                f"address add {each['local']} dev dptunnel nodad"
                for each in addresses
                if each["scope"] != "link"
            ),
            *(f"neigh add {line.partition(' PERMANENT')[0]}" for line in entries if "lladdr" in line),
            *(f"route add {line}" for line in own_routes),
        ]
    )
    for line in entries:
        if " dst " in line:
            node.run("bridge", "fdb", "add", *line.split())


def check_streams_go_on(streams, until):
    """Each stream sends while the damage lasts, and must get its answer afterwards."""
    for stream in streams:
        stream.settimeout(PATIENCE)
        stream.send(struct.pack("!I", 5) + b"hello")
    eventually(until, PATIENCE)
    assert [Answer.decode(stream.recv(1024)[4:]).server for stream in streams] == ["remote"] * len(streams)


def test_routes_and_neighbours_come_back(world):
    node, link = world.n1, link_of(world.client)
    remote_mac = next(line.split()[0] for line in neighbours(node) if " dst " in line)
    comes_back(
        node,
        routes,
        f"ip route del {world.n2.pod_cidr(4)}",
        f"ip route replace {world.n2.pod_cidr(6)} via fd00:77::1 metric 2190",
        f"ip route del {world.client.address(6)}",
        "ip route add 10.244.99.0/24 via 192.168.77.1 proto 219 metric 2190",
    )
    comes_back(
        node,
        neighbours,
        "ip neigh replace 10.244.2.1 dev dptunnel lladdr 02:00:00:00:00:01",
        f"bridge fdb replace {remote_mac} dev dptunnel dst 192.168.77.1",
        f"bridge fdb del {remote_mac} dev dptunnel",
        f"ip neigh del {world.client.address(4)} dev {link}",
    )
    check_basics(world)


def test_flows_that_began_without_their_route_work_once_it_is_back(world):
    """They left by the default route, and so got the uplink's address where the tunnel's is needed."""
    node, service = world.n1, world.service(world.remote)
    with ExitStack() as stack:
        streams, flows = [], []
        with paused(node.agent):
            for family in world.families:
                node.ip([f"route del {world.n2.pod_cidr(family)}"])
                for client, *server in (
                    (world.outside, node.address(family), service.node_port),
                    (node, service.ips[family], SERVICE_PORT),
                    (node, world.remote.address(family), PORT),
                ):
                    flows.append(stack.enter_context(Connection(client, *server, "udp", timeout=SILENCE)))
                    flows[-1].socket.send(b"lost")
                    streams.append(begin_dialling(stack, client, *server))
        for flow, stream in zip(flows, streams, strict=True):
            assert eventually(flow.ask, PATIENCE).server == "remote"
            eventually(stream.getpeername, PATIENCE)


def test_links_come_back(world):
    def outline(node):
        found = snapshot(node)
        return [found[part] for part in ("links", "addresses", "routes", "neighbours", "filters")]

    comes_back(
        world.n1,
        outline,
        "ip link del dptunnel",
        "ip link set dptunnel down mtu 1300",
        f"ip link set {link_of(world.client)} down",
    )
    check_basics(world)


def test_connections_begun_before_the_backend_knows_a_new_tunnel_outlive_a_flap(world):
    """The kernel ends the flows of its own `masquerade` when their link goes down."""
    node, service = world.n1, world.service(world.remote)
    whole = routes(node)
    with ExitStack() as stack:
        with paused(node.agent):
            make_tunnel_anew(node)
            streams = [begin_dialling(stack, node, address, SERVICE_PORT) for address in service.ips.values()]
        for stream in streams:
            eventually(stream.getpeername, PATIENCE)
        passes_once_quiet(node)
        node.ip(["link set dptunnel down"])
        check_streams_go_on(streams, until=lambda: routes(node) == whole)


def test_connections_outlive_a_tunnel_that_cannot_be_repaired_at_once(world):
    node, service = world.n1, world.service(world.remote)
    whole, port = routes(node), tunnel_of(node)["linkinfo"]["info_data"]["port"]
    with ExitStack() as stack:
        streams = [
            stack.enter_context(Connection(node, address, SERVICE_PORT)).socket
            for address in service.ips.values()
        ]
        with node.socket(4, socket.SOCK_DGRAM) as squatter:
            with paused(node.agent):
                node.ip(["link set dptunnel down"])
                eventually(lambda: squatter.bind(("", port)) is None)
            problem(node, "Address already in use")
            passes_once_quiet(node)
        wait_until_healthy(node)
        check_streams_go_on(streams, until=lambda: routes(node) == whole)


def test_sysctls_and_cni_files_come_back(world):
    names = ("ipv4/ip_forward", "ipv6/conf/all/forwarding", "ipv6/conf/eth0/accept_ra")
    paths = [f"/proc/sys/net/{name}" for name in names]
    files = [*world.n1.cni_conf_dir.iterdir(), *world.n1.cni_bin_dir.iterdir()]
    assert world.n1.run("cat", *paths).split() == ["1", "1", "2"]
    comes_back(
        world.n1,
        lambda node: (node.run("cat", *paths), [file.exists() for file in files]),
        "echo 0 >{}; echo 0 >{}; echo 1 >{}; rm ".format(*paths) + " ".join(map(str, files)),
    )
    check_basics(world)


def test_attachments_and_rules_come_back(world, backend):
    if backend == "ebpf":
        comes_back(
            world.n1,
            filters,
            "tc qdisc del dev eth0 clsact",
            f"tc filter del dev {link_of(world.client)} ingress",
            "tc filter del dev lo egress",
        )
    else:
        comes_back(world.n1, tables, "nft flush ruleset")
    check_basics(world)


def test_filters_of_others_are_left_alone(world, backend):
    node, place = world.n1, ("dev", "eth0", "ingress")
    if backend != "ebpf":
        node.run("tc", "qdisc", "add", "dev", "eth0", "clsact")
    before = filters(node)
    node.run("tc", "filter", "add", *place, "prio", "5", *PASS_EVERYTHING_ON)
    with_theirs = filters(node)
    restart([node])
    assert filters(node) == with_theirs
    check_basics(world)
    node.run("tc", "filter", "del", *place, "prio", "5")
    if backend != "ebpf":
        node.run("tc", "qdisc", "del", "dev", "eth0", "clsact")
        return

    node.run("tc", "filter", "replace", *place, "prio", "219", "handle", "219", *PASS_EVERYTHING_ON)
    replaced = filters(node)
    problem(node, "another tc filter has priority 219 on eth0")
    assert not node.is_ready() and filters(node) == replaced
    comes_back(node, routes, f"ip route del {world.client.address(4)}")  # other repairs go on
    node.run("tc", "filter", "del", *place, "prio", "219")
    wait_until_healthy(node)
    assert filters(node) == before


def test_neither_repairs_nor_pods_nor_a_routing_daemon_cause_more_repairs(world):
    node = world.n1
    node.run("ip", "link", "del", "dptunnel")
    reached(world.client, world.remote.address(4))
    at_rest = passes_once_quiet(node)
    for _ in range(4):
        pod = world.pod(node)
        reached(pod, world.remote.address(6))
        world.remove_pod(pod)
        node.ip(f"route {verb} 10.99.0.0/24 via 192.168.77.1" for verb in ("add", "replace", "del"))
        time.sleep(SETTLE_SECONDS)  # so that each round would cost a pass of its own
    assert passes_once_quiet(node) - at_rest <= 1  # on a busy machine, the repair's last may come late


def test_a_peer_that_comes_and_goes_causes_no_pass_over_all_the_others(world):
    peer = objects.node(
        "passing", ["192.168.77.200", "fd00:77::200"], ["10.244.200.0/24", "fd00:10:244:200::/64"]
    )

    def costs_no_pass():
        before = passes_once_quiet(world.n1)
        world.lab.apply(peer)
        eventually(lambda: len(neighbours(world.n1)) == len(entries) + 3)
        world.lab.delete(peer)
        wait_for_paths(world.n1, known)
        assert neighbours(world.n1) == entries
        return passes_once_quiet(world.n1) == before

    entries, known = neighbours(world.n1), paths(world.n1)
    assert costs_no_pass() or costs_no_pass()  # one that an earlier test has caused may come seconds late


def test_a_path_mtu_that_the_kernel_has_learned_is_not_taken_for_a_route(world):
    node, address = world.n1, world.remote.address(6)
    source = ip_network(node.pod_cidr(6))[1]
    quoted = struct.pack("!IHBB", 6 << 28, 1400, socket.IPPROTO_ICMPV6, 64) + source.packed
    quoted += ip_address(address).packed + bytes([128]).ljust(8, b"\0")
    with node.socket(6, socket.SOCK_RAW, socket.IPPROTO_ICMPV6) as router:
        router.sendto(struct.pack("!B3xI", PACKET_TOO_BIG, 1300) + quoted, (str(source), 0))
    eventually(lambda: "mtu 1300" in node.run("ip", "-6", "route", "show", "cache"))
    try:
        assert node.dpctl_json("doctor", "--check=state")["findings"] == []
    finally:
        node.run("ip", "-6", "route", "flush", "cache")


def test_a_taken_tunnel_port_is_named_and_tried_until_free(world):
    with world.n1.socket(4, socket.SOCK_DGRAM) as squatter:
        squatter.bind(("", 4789))
        restart([world.n1], "--vxlan-port=4789")
        assert "Address already in use" in problem(world.n1, "port 4789")
        assert paths(world.n1) == {"n2": {"unreachable"}}
    wait_until_healthy(world.n1)
    assert paths(world.n1) == {"n2": {"vxlan"}}


@pytest.mark.parametrize(
    "rules", ["policy drop;", "policy accept; counter reject with icmpx admin-prohibited;"]
)
def test_a_foreign_forward_drop_is_named(world, rules):
    with nft_table(world.n1, f"chain wall {{ type filter hook forward priority 0; {rules} }}"):
        problem(world.n1, "chain wall of table inet operator")
        assert world.n1.is_ready()
    wait_until_healthy(world.n1)  # or the next case would find this one's problem
