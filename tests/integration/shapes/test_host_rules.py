"""The operator's netfilter rules before routing hold for Services, as they do under kube-proxy."""

from contextlib import ExitStack, contextmanager
from signal import SIGKILL

import pytest

from control.lab import objects
from control.lab.topology import SECOND_UPLINK
from control.lab.traffic import Connection, EchoServer, ask, eventually
from tests.harness.agents import problem, restart, wait_until_healthy
from tests.harness.node_changes import BLOCKLIST, configured, iptables, wait_for_fast_path, wait_for_slow_path
from tests.harness.probes import SILENCE, counted, nft_table, outcome
from tests.harness.steady import reached, steady_traffic
from tests.harness.world import PORT, query

pytestmark = pytest.mark.long

SECOND_ADDRESS = {4: "172.30.0.2", 6: "fd00:30::2"}
FAR_CLIENT = {4: "100.64.0.9", 6: "2001:db8:c::9"}


@pytest.fixture
def ebpf(world):
    """The node that has that backend. Once is enough, so the test is for where that is n1."""
    if world.backends[0] != "ebpf":
        pytest.skip("only the eBPF backend has a fast path")
    return world.n1


def frontends(world, family, *backends):
    services = [world.service(backend) for backend in backends]
    return [
        frontend
        for service in services
        for frontend in ((world.n1.address(family), service.node_port), (service.balancer_ips[family], 80))
    ]


@contextmanager
def dropped_by(way, node, family, client):
    ip = "ip" if family == 4 else "ip6"
    if way.startswith("iptables"):
        _, tool, table = way.split()
        rules = iptables(
            node,
            family,
            f"-t {table} -A PREROUTING -s {client} -p udp -j DROP",
            f"-t {table} -A PREROUTING -s {client} -p tcp -j DROP",
            tool=tool,
        )
    else:
        hook = "prerouting" if way == "verdict map" else 'ingress device "eth0"'
        rules = nft_table(
            node,
            f"""chain bad {{ meta l4proto {{ tcp, udp }} drop; }}
            chain early {{ type filter hook {hook} priority 0
                {ip} saddr vmap {{ {client} : jump bad }}
            }}""",
        )
    with rules:
        yield


@pytest.mark.parametrize("way", ["iptables nft raw", "iptables legacy mangle", "verdict map", "ingress"])
def test_a_blocklist_keeps_a_client_out_and_nobody_else(world, family, way):
    targets = frontends(world, family, world.neighbour, world.remote, world.n1)
    with ExitStack() as stack:
        open_flows = [stack.enter_context(Connection(world.outside, *targets[0], p)) for p in ("tcp", "udp")]
        assert all(flow.ask() for flow in open_flows)
        with dropped_by(way, world.n1, family, world.outside.address(family)):
            wait_for_slow_path(world.n1, family)
            assert {outcome(world.outside, *target, timeout=0.1) for target in targets} == {"dropped"}
            for flow in open_flows:
                flow.socket.settimeout(SILENCE)
                with pytest.raises(TimeoutError):
                    flow.ask()
            for client in (world.n2, world.remote, world.client):
                assert [ask(client, *target).server for target in targets[::2]] == [
                    "neighbour",
                    "remote",
                    "n1",
                ]
        assert all(ask(world.outside, *target) for target in targets)


def test_rules_see_the_address_and_port_that_were_dialled(world, family, protocol):
    node_port, balancer, *others = frontends(world, family, world.neighbour, world.neighbour)
    rules = (
        f"-t raw -A PREROUTING -p {protocol} --dport {node_port[1]} -j DROP",
        f"-t raw -A PREROUTING -d {balancer[0]} -j DROP",
    )
    with iptables(world.n1, family, *rules):
        wait_for_slow_path(world.n1, family)
        assert [outcome(world.outside, *target, protocol) for target in (node_port, balancer)] == [
            "dropped"
        ] * 2
        assert all(ask(world.outside, *target, protocol).server == "neighbour" for target in others)


def test_untracked_traffic_reaches_no_service(world, family):
    (untracked, _, other, _) = frontends(world, family, world.neighbour, world.neighbour)
    with iptables(world.n1, family, f"-t raw -A PREROUTING -p tcp --dport {untracked[1]} -j NOTRACK"):
        wait_for_slow_path(world.n1, family)
        assert outcome(world.outside, *untracked, timeout=2) in ("refused", "dropped")
        assert ask(world.outside, *other).server == "neighbour"


@contextmanager
def client_behind_second_nic(node, family, selector):
    """The default route leads to the first NIC. Only what `selector` picks is routed back to the client."""
    gateway, client, near = node.beside, FAR_CLIENT[family], SECOND_ADDRESS[family]
    node.set_sysctls({f"ipv4/conf/{SECOND_UPLINK}/rp_filter": "2"})
    with (
        configured(gateway, f"address add {client} dev lo nodad", f"route add {near} dev eth0 src {client}"),
        configured(
            node,
            f"-{family} rule add {selector} table 7",
            f"route add default via {gateway.address(family)} table 7",
        ),
    ):
        yield


def test_replies_follow_the_connections_mark(world, family, protocol):
    node, gateway, client = world.n1, world.n1.beside, FAR_CLIENT[family]
    marking = (
        f"-t mangle -A PREROUTING -i {SECOND_UPLINK} -m conntrack --ctstate NEW -j CONNMARK --set-mark 7",
        "-t mangle -A PREROUTING -m conntrack --ctdir REPLY -j CONNMARK --restore-mark",
        "-t mangle -A OUTPUT -j CONNMARK --restore-mark",
    )
    near = SECOND_ADDRESS[family]
    services = {backend.name: world.service(backend) for backend in (world.neighbour, world.remote, world.n1)}
    services |= {"refused": world.service(world.neighbour, target_ports=[9])}
    with client_behind_second_nic(node, family, "fwmark 7"), iptables(node, family, *marking):
        wait_for_slow_path(node, family)
        for name, service in services.items():
            assert outcome(gateway, near, service.node_port, protocol, timeout=2) == name
        assert ask(gateway, near, services["neighbour"].node_port, protocol).source == client


def test_replies_follow_a_rule_for_the_address_that_was_dialled(world, ebpf, family, protocol):
    """The fast path does so by itself, and a first rule must not end that."""
    gateway, near = ebpf.beside, SECOND_ADDRESS[family]
    services = {backend.name: world.service(backend) for backend in (world.neighbour, world.remote)}
    services |= {"refused": world.service()}
    with client_behind_second_nic(ebpf, family, f"from {near}"), nft_table(ebpf, BLOCKLIST):
        wait_for_slow_path(ebpf, family)
        for name, service in services.items():
            ebpf.ip([f"neighbour flush dev {SECOND_UPLINK}"])
            assert outcome(gateway, near, service.node_port, protocol, timeout=2) == name


def test_a_udp_flow_follows_its_service_to_the_node_itself_and_away(world, family):
    """As a host-network DaemonSet rolls behind an external IP of the node's, and is then deleted."""
    address = world.n1.address(family)
    with nft_table(world.n1, BLOCKLIST), Connection(world.outside, address, PORT, "udp") as flow:
        wait_for_slow_path(world.n1, family)
        service = world.service(world.n2, ports=objects.tcp_and_udp(PORT)[1:], externalIPs=[address])
        for backend in (world.n2, world.n1, world.n2):
            world.set_endpoints(service, backend)
            assert flow.ask().server == backend.name
        world.withdraw_services()
        world.settle()
        assert flow.ask().server == "n1"


def test_dockers_guards_of_its_containers_cost_no_fast_path(world, ebpf):
    guards = [
        f"-t raw -A PREROUTING -d {address} ! -i docker0 -j DROP" for address in ("172.17.0.2", "127.0.0.1")
    ]
    with (
        configured(ebpf, "link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0"),
        iptables(ebpf, 4, *guards),
        iptables(ebpf, 6, "-t raw -A PREROUTING -d fd99::2 -j DROP"),  # shows that the agent has looked
    ):
        wait_for_slow_path(ebpf, 6)
        eventually(lambda: len(query(ebpf, "status")["slowPath"]) == 1)


def test_others_masquerade_leaves_a_service_working(world, family):
    """As Tailscale's does with all that the node forwards for its peers."""
    service = world.service(world.neighbour)
    rule = f"-t nat -A POSTROUTING -s {world.outside.address(family)} -j MASQUERADE"
    with nft_table(world.n1, BLOCKLIST), iptables(world.n1, family, rule):
        wait_for_slow_path(world.n1, family)
        assert ask(world.outside, world.n1.address(family), service.node_port).server == "neighbour"


def test_one_port_reaches_two_services_at_once(world, family, protocol):
    services = [world.service(backend) for backend in (world.neighbour, world.client, world.remote)]
    with nft_table(world.n1, BLOCKLIST), ExitStack() as stack:
        wait_for_slow_path(world.n1, family)
        port = services[0].node_port - 10000
        flows = [
            stack.enter_context(Connection(world.outside, each.balancer_ips[family], 80, protocol, port))
            for each in services
        ]
        for _ in range(2):
            assert [flow.ask().server for flow in flows] == ["neighbour", "client", "remote"]


def test_an_external_ip_that_is_its_own_endpoint_is_served(world, family, protocol):
    address = world.n1.address(family)
    world.service(
        world.n1,
        ports=objects.tcp_and_udp(PORT)[:: 1 if protocol == "tcp" else -1][:1],
        externalIPs=[address],
    )
    with nft_table(world.n1, BLOCKLIST):
        wait_for_slow_path(world.n1, family)
        assert ask(world.outside, address, PORT, protocol)[:2] == ("n1", world.outside.address(family))


def test_a_udp_flow_that_began_before_its_service_starts_to_work(world, family):
    port = {"name": "udp", "protocol": "UDP", "port": 80, "nodePort": 32710 + family}
    with (
        nft_table(world.n1, BLOCKLIST),
        Connection(world.outside, world.n1.address(family), port["nodePort"], "udp", timeout=SILENCE) as flow,
    ):
        wait_for_slow_path(world.n1, family)
        with pytest.raises(ConnectionRefusedError):
            flow.ask()
        world.service(world.neighbour, ports=[port])
        assert eventually(flow.ask).server == "neighbour"


def test_the_slow_path_keeps_policy_and_records(world, family):
    guarded = world.pod(world.n1, labels={"app": "guarded"})
    open_door, closed_door = (world.service(pod) for pod in (world.neighbour, guarded))
    policy = objects.network_policy("closed", {"app": "guarded"}, ingress=[])
    world.lab.apply(policy)
    with nft_table(world.n1, BLOCKLIST):
        wait_for_slow_path(world.n1, family)
        eventually(lambda: outcome(world.outside, closed_door.balancer_ips[family], 80) == "dropped")
        assert ask(world.outside, open_door.balancer_ips[family], 80).server == "neighbour"
        found = eventually(
            lambda: world.n1.dpctl("flows", "--service", open_door.name, "-o", "json").stdout.strip("[]\n"),
            30,
        )
        assert world.outside.address(family) in found and open_door.balancer_ips[family] in found
    world.lab.delete(policy)
    world.remove_pod(guarded)


@pytest.mark.parametrize("tool", ["nft", "legacy"])
def test_a_cluster_ip_that_the_node_serves_itself_is_left_to_it(world, family, protocol, tool):
    """As node-local-dns does it."""
    service = world.service(
        world.remote,
        ports=[*objects.tcp_and_udp(53), {"name": "metrics", "port": 9153, "nodePort": 0}],
        target_ports=[PORT, {"name": "metrics", "port": PORT}],
    )
    node, address = world.n1, service.ips[family]
    rules = [
        f"-t raw -A {chain} -{side} {address} -p {each} --{side}port 53 -j NOTRACK"
        for chain, side in (("PREROUTING", "d"), ("OUTPUT", "d"), ("OUTPUT", "s"))
        for each in ("tcp", "udp")
    ]

    def server(client, port=53):
        return ask(client, address, port, protocol if port == 53 else "tcp").server

    with (
        configured(node, f"address add {address} dev lo nodad"),
        EchoServer(node, 53, "cache"),
        EchoServer(node, 9153, "cache"),
    ):
        eventually(lambda: address in node.dpctl("services").stdout)
        assert server(world.client) == "remote"
        with iptables(node, family, *rules, tool=tool):
            eventually(lambda: server(world.client) == "cache")
            assert [server(node), server(world.remote), server(world.client, 9153)] == [
                "cache",
                "remote",
                "remote",
            ]
            eventually(lambda: query(node, "status")["slowPath"] == [])
    eventually(lambda: server(world.client) == "remote")


def test_only_rules_that_act_cost_the_fast_path(world, ebpf, family):
    other, service = 10 - family, world.service(world.neighbour)
    rules = f"""
        counter seen {{}}
        chain early {{ type filter hook prerouting priority raw
            th dport {service.node_port} counter name seen
            meta nfproto ipv{other} fib saddr . iif oif missing drop
        }}
        chain late {{ type filter hook input priority 0; tcp dport 23 drop; }}"""
    wait_for_fast_path(ebpf)
    with nft_table(ebpf, rules):
        (reason,) = wait_for_slow_path(ebpf, other)
        assert "chain early of table inet operator may drop" in reason
        assert reason in " ".join(ebpf.dpctl("status").stdout.split())
        assert ask(world.outside, ebpf.address(family), service.node_port) and counted(ebpf, "seen") == 0
        assert ask(world.outside, ebpf.address(other), service.node_port) and counted(ebpf, "seen") > 0


def test_connections_outlive_the_coming_and_going_of_rules_and_of_the_agent(world, ebpf):
    backends = (world.neighbour, world.remote, world.n1)
    paths = [
        (world.outside, *frontend)
        for family in world.families
        for frontend in frontends(world, family, *backends)
    ]
    wait_for_fast_path(ebpf)
    for path in paths:
        reached(*path)
    with steady_traffic(paths, dialled=(), pause=0.05):
        for _ in range(2):
            with nft_table(ebpf, BLOCKLIST):
                wait_for_slow_path(ebpf, 6)
                with steady_traffic(paths, pause=0.05):
                    restart([ebpf], signal=SIGKILL)
            wait_for_fast_path(ebpf)
    assert "dataplane_detour" not in ebpf.run("nft", "list", "tables")


@pytest.mark.parametrize(
    "damage",
    [
        "nft delete table inet dataplane_detour",
        "ip link del dpvdetour",
        "ip link set dpvdetour-bpf down",
        "ip route flush dev dpvdetour",
    ],
)
def test_the_detour_is_repaired_and_its_connections_go_on(world, ebpf, damage):
    (frontend, _) = frontends(world, 4, world.neighbour)
    with nft_table(ebpf, BLOCKLIST):
        wait_for_slow_path(ebpf, 4)
        with Connection(world.outside, *frontend, timeout=30) as connection:
            before = connection.ask()
            ebpf.run(*damage.split())
            assert connection.ask() == before
        wait_until_healthy(ebpf)


def test_the_operator_may_choose_to_skip_the_rules(world, ebpf, family):
    (frontend, _) = frontends(world, family, world.neighbour)
    with dropped_by("verdict map", ebpf, family, world.outside.address(family)):
        restart([ebpf], "--host-rules=skip")
        assert ask(world.outside, *frontend).server == "neighbour"
        assert query(ebpf, "status")["slowPath"] == []
        restart([ebpf])
        assert outcome(world.outside, *frontend) == "dropped"


def test_a_forward_chain_that_stops_the_slow_path_is_named(world, ebpf):
    forward = """chain forward { type filter hook forward priority 0; policy drop
        ct state established,related accept; iifname "dpv*" accept; }"""
    with nft_table(ebpf, f"{BLOCKLIST}\n{forward}"):
        assert "packets to pods" in problem(ebpf, "chain forward of table inet operator")
    wait_until_healthy(ebpf)
