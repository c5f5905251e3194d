"""Links without an address or without Ethernet headers, others' bridges, and links that change."""

import itertools
from contextlib import ExitStack, closing, contextmanager

import pytest

from control.lab.host import Host
from control.lab.traffic import Connection, EchoServer, ask, eventually
from tests.harness.agents import restart, status
from tests.harness.lab.vpn import Vpn
from tests.harness.node_changes import configured
from tests.harness.probes import SILENCE, nft_table, outcome, servers
from tests.harness.steady import reached
from tests.harness.world import PORT, World

pytestmark = pytest.mark.long

NEAR_END = {4: "172.31.0.1", 6: "fd31::1"}
FAR_END = {4: "172.31.0.9", 6: "fd31::9"}
STATEFUL = """
    chain early { type filter hook prerouting priority mangle; ct state invalid drop; }
    chain forward { type filter hook forward priority 0; ct state invalid drop; }"""

_numbers = itertools.count()


@contextmanager
def machine(world):
    name = f"machine-{next(_numbers)}"
    host = Host(name, world.lab.topology.namespace_for(name))
    host.addresses = FAR_END
    with EchoServer(host, PORT):
        yield host
    host.destroy()


def number(host, link, addresses):
    host.set_sysctls({f"ipv6/conf/{link}/accept_dad": "0"})
    host.ip(
        [
            f"link set {link} up",
            f"address add {addresses[4]}/24 dev {link}",
            f"address add {addresses[6]}/64 dev {link}",
        ]
    )


def check_neighbour_is_served(world, host, link):
    """`host` has the node as its gateway."""
    host.ip(f"route replace default via {NEAR_END[family]} dev eth0" for family in world.families)
    eventually(lambda: link in status(world.n1)["uplinks"])
    # That may be the last test's link of this name, or this one without its addresses.
    eventually(lambda: all(reached(world.client, FAR_END[f]).source == NEAR_END[f] for f in world.families))
    backends = (world.neighbour, world.remote, world.n1, host)
    services = {backend.name: world.service(backend) for backend in backends}
    for family, protocol in itertools.product(world.families, ("tcp", "udp")):
        assert reached(world.client, host.address(family), PORT, protocol).source == NEAR_END[family]
        assert ask(host, world.client.address(family), PORT, protocol).source == FAR_END[family]
        for name, service in services.items():
            for client in (host, world.client, world.n1):
                for target in ((service.ips[family], 80), (NEAR_END[family], service.node_port)):
                    assert ask(client, *target, protocol).server == name, (client, target)


def test_a_vpn_that_appears_brings_and_takes_traffic(world):
    with machine(world) as far, closing(Vpn(world.n1, "tun0", far, "eth0")):
        number(world.n1, "tun0", NEAR_END)
        number(far, "eth0", FAR_END)
        check_neighbour_is_served(world, far, "tun0")
    assert "dataplane_masquerade" not in world.n1.run("nft", "list", "tables")


@pytest.mark.parametrize("calls", ["0", "1"], ids=["plain", "bridge-nf"])
def test_another_programs_container_works_with_pods_and_services(world, calls):
    node = world.n1
    node.set_sysctls({f"bridge/bridge-nf-call-{table}tables": calls for table in ("ip", "ip6")})
    with (
        machine(world) as container,
        configured(node, "link add docker0 type bridge mcast_snooping 0"),
        nft_table(node, STATEFUL),
    ):
        node.ip(
            [f"link add veth{calls} up master docker0 type veth peer name eth0 netns {container.namespace}"]
        )
        number(node, "docker0", NEAR_END)
        number(container, "eth0", FAR_END)
        check_neighbour_is_served(world, container, "docker0")
        node.ip([f"link del veth{calls}"])


@pytest.mark.parametrize("flags", [(), ("--uplink=eth0",)], ids=["detected", "not-an-uplink"])
def test_the_local_policy_holds_on_a_link_without_an_address(world, family, protocol, flags):
    """The router sends by a link of its own, and gets the replies by the node's default route."""
    node, router = world.n1, world.outside
    near = world.service(world.neighbour, world.remote, externalTrafficPolicy="Local")
    far = world.service(world.remote, externalTrafficPolicy="Local")
    macs = "address 02:00:00:00:00:01"
    with ExitStack() as stack:
        if flags:
            restart([node], *flags)
            stack.callback(restart, [node])
        node.set_sysctls({"ipv4/conf/all/rp_filter": "0", "ipv4/conf/default/rp_filter": "0"})
        stack.callback(node.set_sysctls, {"ipv4/conf/all/rp_filter": "1", "ipv4/conf/default/rp_filter": "1"})
        node.ip([f"link add bare up {macs} type veth peer name wire {macs} netns {router.namespace}"])
        stack.callback(node.ip, ["link del bare"])
        router.ip(["link set wire arp off up"])
        for service in (near, far):
            router.ip([f"route add {service.balancer_ips[family]} dev wire src {router.address(family)}"])
        eventually(lambda: servers(router, near.balancer_ips[family], 80, protocol) == {"neighbour"})
        assert outcome(router, far.balancer_ips[family], 80, protocol) == "dropped"
        assert ask(router, near.balancer_ips[family], 80, protocol).source == router.address(family)
        assert "bare" not in status(node)["uplinks"]


def test_pods_are_masqueraded_on_a_link_that_has_only_a_route(world, family):
    node = world.n1
    with machine(world) as far, closing(Vpn(node, "tun1", far, "eth0")):
        far.ip(
            [
                f"address add {FAR_END[family]} dev eth0 nodad",
                f"route add {'0.0.0.0/0' if family == 4 else '::/0'} dev eth0",
            ]
        )
        node.ip([f"route add {FAR_END[family]} dev tun1"])
        own = reached(node, FAR_END[family]).source
        eventually(lambda: ask(world.client, FAR_END[family], PORT, timeout=SILENCE).source == own)


@pytest.mark.parametrize("change", ["renamed", "made again"])
def test_connections_outlive_a_change_of_the_uplink(backend, change):
    with World((backend,) * 2) as world, ExitStack() as stack:
        node, service = world.n1, world.service(world.remote)
        paths = [
            path
            for family in world.families
            for path in (
                (world.client, service.ips[family], 80),
                (node, service.ips[family], 80),
                (world.client, world.internet[family], PORT),
                (world.outside, node.address(family), service.node_port),
            )
        ]
        flows = {path: stack.enter_context(Connection(*path, timeout=30)) for path in paths}
        before = {path: flow.ask() for path, flow in flows.items()}
        mac = node.run("ip", "-brief", "link", "show", "eth0").split()[2]
        node.stop_agent()
        if change == "renamed":
            node.ip(["link set eth0 down", "link set eth0 name enp1s0", "address flush dev enp1s0"])
        else:
            node.ip(["link del eth0"])
            peer = f"peer name enp1s0 address {mac} netns {node.namespace}"
            world.lab.topology.switch.ip([f"link add n1 up master bridge0 type veth {peer}"])
        number(node, "enp1s0", node.addresses)
        node.ip(f"route add default via {gateway}" for gateway in node.gateways.values())
        node.start_agent()
        assert {path: flow.ask() for path, flow in flows.items()} == before
