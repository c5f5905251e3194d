"""Egress by DNS name, with a real CoreDNS. tests/bpf/test_domain_names.py has the reading of replies."""

import json
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from ipaddress import ip_address
from signal import SIGKILL, SIGTERM

import pytest

from control.lab import objects
from control.lab.traffic import Connection, ask, eventually
from tests.harness.agents import http_get, patched_by, restart, wait_until_healthy
from tests.harness.dns import resolve
from tests.harness.lab.coredns import CLUSTER_DNS, coredns
from tests.harness.lab.name_server import TARGET_PORT, address_records, look_up, name_server
from tests.harness.plugin import Plugin
from tests.harness.policy.world import FAMILIES, LEAST_TTL, PORTS, PolicyProbe, audited, check, denials
from tests.harness.probes import nft_table, steps, trace
from tests.harness.world import PORT, query

NAMES = (
    "api",
    "x.wild",
    "y.x.wild",
    "target",
    "tcp",
    "brief",
    "old",
    "kept",
    "late",
    "big",
    "secret",
    "wild",
    "other",
)
ADDRESSES = {name: {4: f"203.0.113.{100 + n}", 6: f"2001:db8::1:{n + 1:x}"} for n, name in enumerate(NAMES)}
PATTERNS = [
    "API.test.",
    "*.wild.test",
    *(f"{each}.test" for each in ("alias", "tcp", "brief", "old", "kept", "late", "big")),
]
TITLE = "ClusterNetworkPolicy names"
TO_DNS = {"action": "Accept", "to": [{"networks": ["0.0.0.0/0", "::/0"]}]} | {
    "protocols": [
        {each: {"destinationPort": {"number": port}}} for each in ("udp", "tcp") for port in (53, TARGET_PORT)
    ]
}

# An agent that is held up just after it has programmed a Service.
LINGERING = """
import time
from dataplane.ebpf.backend import EbpfBackend
from dataplane.nftables.backend import NetlinkBackend
for each in (EbpfBackend, NetlinkBackend):
    each.update_frontends = lambda *args, update=each.update_frontends: (update(*args), time.sleep(1))
"""


def policies(patterns=PATTERNS):
    by_name = {"name": "web", "action": "Accept", "to": [{"domainNames": patterns}]}
    by_name["protocols"] = [{each: {"destinationPort": {"number": PORT}}} for each in ("tcp", "udp")]
    return objects.cluster_policy("names", "Admin", 1, egress=[TO_DNS, by_name]), objects.network_policy(
        "closed", policyTypes=["Egress"]
    )


@pytest.fixture(scope="module", autouse=True)
def dns_service(policy_world):
    records = ["alias CNAME middle", "middle CNAME target"]
    for name, addresses in ADDRESSES.items():
        if name == "big":
            filling = (ip_address(stem) + n for stem in ("198.18.0.0", "2001:db8:b::") for n in range(1, 131))
            records += address_records(name, map(str, filling))
        records += address_records(name, addresses.values(), 1 if name in ("brief", "old") else "")
    everything = [each for addresses in ADDRESSES.values() for each in addresses.values()]
    policy_world.outside.ip(f"address add {each} dev lo" for each in everything)
    with name_server(policy_world.lab, records) as service:
        policy_world.settle()
        yield service


@pytest.fixture
def pod(world, here):
    """One that has looked nothing up."""
    pod = world.pod(here.node)
    yield pod
    world.remove_pod(pod)


def to(pod, *names, port=PORT):
    return [PolicyProbe(pod, ADDRESSES[name][family], port) for name in names for family in FAMILIES]


def look_up_all(pod, *names, **options):
    for name in names:
        for family in FAMILIES:
            assert look_up(pod, f"{name}.test", family, **options)


@contextmanager
def connections(pod, name):
    with ExitStack() as stack:
        opened = [
            stack.enter_context(Connection(pod, each, PORT, timeout=10)) for each in ADDRESSES[name].values()
        ]
        for each in opened:
            each.ask()
        yield opened


def test_a_pod_reaches_what_the_server_gave_it_for_an_allowed_name_and_nothing_else(world, here, pod):
    world.enforce(*policies())
    look_up_all(pod, "Api", "x.wild", "y.x.wild", "alias", "secret", "wild")
    look_up_all(pod, "tcp", tcp=True)
    for family in FAMILIES:
        assert look_up(pod, "late.test", family, server=world.outside.address(family))
    look_up_all(here.neighbour, "kept")
    check(
        allowed=to(pod, "api", "x.wild", "y.x.wild", "target", "tcp"),
        denied=[*to(pod, "secret", "wild", "late", "kept", "other"), *to(pod, "api", port=PORTS[1])],
    )
    check(allowed=[each._replace(protocol="udp") for each in to(pod, "api")])

    def denied():
        return {
            (each["destination"]["ip"], each["destination"]["port"])
            for each in denials(here.node)
            if each["source"].get("pod") == pod.name
        }

    expected = {
        (each.address, each.port)
        for each in (*to(pod, "secret", "wild", "late", "kept", "other"), *to(pod, "api", port=PORTS[1]))
    }
    assert eventually(lambda: len(found := denied()) >= len(expected) and found) == expected


def test_policies_trace_and_records_show_the_name_and_the_rule(world, here, pod):
    world.enforce(*policies())
    assert "api.test; *.wild.test" in here.node.dpctl("policies", "--pod", pod.name).stdout
    source, address = f"default/{pod.name}", ADDRESSES["x.wild"][4]
    assert trace(here.node, source, address, PORT)["verdict"] == "dropped"
    look_up_all(pod, "x.wild")
    with connections(pod, "x.wild"):
        for destination in (address, "y.x.wild.test"):
            (step,) = steps(trace(here.node, source, destination, PORT), "policy")
            assert (step["action"], step["policy"], step["domainName"]) == ("allow", TITLE, "*.wild.test")
        lines = here.node.dpctl("flows", "--active", "--pod", pod.name, f"--port={PORT}", "-o", "json").stdout
    allowed_by = {"policy": TITLE, "policyRule": "egress[1] web", "domainName": "*.wild.test"}
    records = list(map(json.loads, lines.splitlines()))
    assert [(each["destination"]["dns"], each["allowedBy"]) for each in records] == [
        ("x.wild.test", allowed_by)
    ] * 2


@pytest.mark.long
def test_an_open_connection_outlives_the_ttl_and_a_change_of_pattern_but_not_the_rule(world, pod):
    look_up_all(pod, "old")  # before there is any rule
    with connections(pod, "old") as older:
        world.enforce(*policies())
        look_up_all(pod, "brief", "x.wild")
        with connections(pod, "brief") as brief:
            time.sleep(LEAST_TTL + 2)
            world.enforce(*policies(["brief.test", "old.test", "*.wild.test", "x.wild.test"]))
            check(allowed=to(pod, "x.wild"), denied=to(pod, "brief", "old"))
            for each in (*older, *brief):
                each.ask()
            world.enforce(*policies(["old.test"]))
            check(denied=to(pod, "x.wild"))
            older[0].ask()
            brief[0].socket.settimeout(0.3)
            with pytest.raises(TimeoutError):
                brief[0].ask()


@pytest.mark.long
def test_the_first_replies_of_a_new_server_teach(world, here, pod, dns_service):
    world.lab.delete(dns_service)
    try:
        world.enforce(*policies())
        restart([here.node], wrapper=patched_by(LINGERING))
        world.lab.apply(dns_service)
        for family, kind in ((4, "A"), (6, "AAAA")):  # eBPF writes a Service's frontends one by one
            eventually(partial(resolve, pod, CLUSTER_DNS[family], "api.test", kind, timeout=0.1))
        check(allowed=to(pod, "api"))
    finally:
        world.lab.apply(dns_service)
        restart([here.node])


@pytest.mark.long
@pytest.mark.parametrize(
    "options", [{"tcp": True}, {"use_edns": 0, "payload": 4096}], ids=["segments", "fragments"]
)
def test_a_reply_in_several_packets_teaches_every_address(world, here, pod, options):
    world.enforce(*policies())
    world.outside.ip(["link set eth0 gso_max_segs 1"])
    for family in FAMILIES:
        # The first reply may be what teaches the server the path's MTU.
        found = eventually(lambda family=family: _tolerant_look_up(pod, family, options))
        assert len(found) == 131
        for address in (found[0], found[-1]):
            eventually(
                lambda address=address: (
                    trace(here.node, f"default/{pod.name}", address, PORT)["verdict"] == "forwarded"
                )
            )
    check(allowed=to(pod, "big"))


def _tolerant_look_up(pod, family, options):
    try:
        return look_up(pod, "big.test", family, server=CLUSTER_DNS[4], **options)
    except TimeoutError:
        return None


@pytest.mark.parametrize("signal", [SIGKILL, SIGTERM])
@pytest.mark.long
def test_what_is_learned_outlives_the_agent_and_ebpf_learns_without_it(world, here, pod, signal):
    is_ebpf = query(here.node, "status")["backend"] == "ebpf"
    world.enforce(*policies())
    look_up_all(pod, "kept")
    with connections(pod, "kept") as opened:
        here.node.stop_agent(signal)
        try:
            for name, options in (("late", {}), ("tcp", {"tcp": True})):
                look_up_all(pod, name, **options)
            datagrams = [
                each._replace(protocol="udp") for each in to(pod, "late", "tcp")
            ]  # which are sent once
            check(**{"allowed" if is_ebpf else "denied": datagrams})
        finally:
            restart([here.node])
        check(allowed=to(pod, "kept"), denied=to(pod, "api"))
        for each in opened:
            each.ask()
    wait_until_healthy(here.node)


@pytest.mark.long
def test_what_is_learned_outlives_new_maps_a_change_of_backend_and_a_flushed_ruleset(world):
    pod = world.pod(node := world.n1)
    world.enforce(*policies())
    look_up_all(pod, "kept")
    try:
        restart([node], "--limit=learned=1000", signal=SIGKILL)
        check(allowed=to(pod, "kept"))
        restart([node], "--backend=netlink", signal=SIGKILL)
        look_up_all(pod, "api")
        check(allowed=to(pod, "kept", "api"), denied=to(pod, "late"))
        node.run("nft", "flush ruleset")
        eventually(lambda: "dataplane_policy" in node.run("nft", "list tables"))
        check(allowed=to(pod, "kept", "api"), denied=to(pod, "late"))
    finally:
        restart([node], "--backend=ebpf")
    check(allowed=to(pod, "kept", "api"), denied=to(pod, "late"))
    world.remove_pod(pod)


def test_the_first_packet_after_a_lookup_arrives_and_is_no_denial(world, pod, here):
    def counted():
        lines = http_get(here.node, "/metrics")[1].splitlines()
        return [
            line
            for line in lines
            if line.startswith("dataplane_policy_denials_total") and "default/closed" in line
        ]

    world.enforce(*policies())
    before = counted()
    for family in FAMILIES:
        for name, protocol in (("api", "tcp"), ("late", "udp")):  # the datagram is sent only once
            assert ask(
                pod,
                *look_up(pod, f"{name}.test", family),
                PORT,
                protocol,
                b"odd" + b"?" * (family == 4),
                timeout=10,
            )
    assert sum(float(line.split()[-1]) for line in counted()) <= sum(
        float(line.split()[-1]) for line in before
    )
    assert [each for each in denials(here.node) if each["source"].get("pod") == pod.name] == []


def test_on_netlink_a_pods_addresses_go_with_it(world):
    """The sets hold its own address, which the next pod may get."""

    def has_elements():
        return f"{address} . " in world.n2.run("nft", "list table inet dataplane_policy")

    address = (pod := world.pod(world.n2)).address(4)
    world.enforce(*policies())
    look_up_all(pod, "kept")
    eventually(has_elements)
    world.remove_pod(pod)
    assert not has_elements()


@pytest.mark.long
def test_on_netlink_a_pod_with_too_many_addresses_loses_only_its_idle_ones(world):
    hoarder, modest = world.pod(node := world.n2), world.pod(node)
    world.enforce(*policies())
    restart([node], "--limit=netlink_learned=64")
    try:
        look_up_all(modest, "brief", "kept")
        look_up_all(hoarder, "brief")
        with connections(hoarder, "brief") as opened:
            look_up_all(hoarder, "big", tcp=True)
            time.sleep(1)  # so that the last address is the last to expire
            look_up_all(hoarder, "api")
            check(allowed=[*to(hoarder, "api"), *to(modest, "kept")])
            elements = node.run("nft", "list table inet dataplane_policy").count(f"{hoarder.address(4)} . ")
            assert 0 < elements <= 2 * 64
            world.enforce(*policies([*PATTERNS, "more.test"]))  # which has every connection judged again
            for each in opened:
                each.ask()
    finally:
        restart([node])
        for pod in (hoarder, modest):
            world.remove_pod(pod)


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("--no-services",)], ids=["alone", "beside-a-proxy"])
def test_a_cache_on_the_node_teaches_although_conntrack_leaves_it_out(world, here, pod, flags):
    node, server = here.node, "169.254.20.10"
    untracked = f"""
        chain in {{ type filter hook prerouting priority raw; ip daddr {server} notrack; }}
        chain out {{ type filter hook output priority raw; ip saddr {server} notrack; }}"""
    world.enforce(*policies())
    node.ip([f"address add {server}/32 dev lo"])
    try:
        with (
            nft_table(node, untracked),
            coredns(world.lab, node, f". {{\n forward . {world.outside.address(4)}\n}}", {}),
        ):
            restart([node], f"--dns-server={server}", *flags)
            look_up_all(pod, "api", "secret", server=server)
            look_up_all(pod, "tcp", server=server, tcp=True)
            look_up_all(pod, "late", server=world.outside.address(4))
            check(allowed=to(pod, "api", "tcp"), denied=to(pod, "secret", "late"))
    finally:
        node.ip([f"address del {server}/32 dev lo"])
        restart([node])


@pytest.mark.long
def test_impact_shows_a_client_that_keeps_an_address_for_too_long(world, pod):
    def impact():
        found = Plugin.on(world.nodes).json("policy", "impact")["denials"]
        return [each["destination"] for each in found if each["source"].get("workload") == f"Pod/{pod.name}"]

    world.enforce(*map(audited, policies()))
    look_up_all(pod, "brief", "api")
    time.sleep(LEAST_TTL + 2)
    check(allowed=to(pod, "brief", "api"))
    assert eventually(impact) == [{"dns": "brief.test"}]
