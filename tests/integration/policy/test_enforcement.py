"""What random policies do not reach: time, translation, odd packets, restarts, and being told."""

from collections import Counter
from contextlib import ExitStack
from signal import SIGKILL

import pytest
from scapy.layers.inet import TCP, UDP
from scapy.layers.inet6 import IPv6ExtHdrDestOpt

from control.lab import objects
from control.lab.traffic import Connection, ask, eventually
from tests.harness.agents import restart
from tests.harness.policy.world import FAMILIES, PORTS, PROTOCOLS, check, denials, probes
from tests.harness.probes import SILENCE, capture, ip_header, outcome, send_raw, steps, trace
from tests.harness.prometheus import samples, total
from tests.harness.world import PORT, SERVICE_PORT, query


def named(pod):
    return {"matchLabels": {"name": pod.name}}


def isolate(pod, name="isolate", **rules):
    """`ingress` and `egress` isolate it in that direction."""
    kinds = [direction.capitalize() for direction in rules]
    return objects.network_policy(name, podSelector=named(pod), policyTypes=kinds, **rules)


def admin_deny(direction, peer):
    rule = {"name": "no", "action": "Deny", "from" if direction == "ingress" else "to": [peer]}
    return objects.admin_policy("guard", 1, **{direction: [rule]})


def test_a_pods_own_node_reaches_it_whatever_is_denied(world, here):
    service = world.service(here.pod)
    everything = {"networks": ["0.0.0.0/0", "::/0"]}
    world.enforce(isolate(here.pod, ingress=[], egress=[]), admin_deny("egress", everything))
    frontends = [
        (here.pod.addresses, PORT),
        (service.ips, SERVICE_PORT),
        (here.node.addresses, service.node_port),
    ]
    check(
        allowed=[probe for frontend in frontends for probe in probes(here.node, *frontend)],
        denied=[
            *(probe for frontend in frontends for probe in probes(here.peer, *frontend)),
            *probes(here.pod, here.node.addresses),
        ],
    )


def test_a_client_from_outside_is_judged_by_its_own_address_and_the_pods_port(world, here):
    service = world.service(here.pod)
    outside = [
        {"ipBlock": {"cidr": f"{address}/{32 if f == 4 else 128}"}}
        for f, address in world.outside.addresses.items()
    ]
    knocks = probes(world.outside, here.node.addresses, service.node_port)
    for port, verdict in ((PORT, "allowed"), (service.node_port, "denied")):
        ports = [{"protocol": each.upper(), "port": port} for each in PROTOCOLS]
        world.enforce(isolate(here.pod, ingress=[{"from": outside, "ports": ports}]))
        check(**{verdict: knocks})


def test_a_hairpin_passes_network_policy_but_not_an_admins(world, here):
    hairpins = probes(here.pod, world.service(here.pod).ips, SERVICE_PORT)
    world.enforce(isolate(here.pod, ingress=[], egress=[]))
    check(allowed=hairpins)
    world.enforce(admin_deny("ingress", {"namespaces": {}}))
    check(denied=hairpins)


def test_an_address_without_an_owner_is_allowed_by_no_selector_and_escapes_no_deny(world, here):
    knocks = probes(here.remote, here.pod.addresses)
    by_selector = isolate(here.pod, ingress=[{"from": [{"namespaceSelector": {}}]}])
    nobody = admin_deny("ingress", {"namespaces": {"matchLabels": {"no": "body"}}})
    for policy in (by_selector, nobody):
        world.lab.apply(here.remote.manifest())
        world.enforce(policy)
        check(allowed=knocks)
        world.lab.delete(here.remote.manifest())
        world.settle()
        check(denied=knocks)


@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_a_change_stops_open_connections_both_ways_and_lets_them_go_on(world, here, direction):
    client, server = (here.remote, here.pod) if direction == "ingress" else (here.pod, here.remote)
    with ExitStack() as stack:
        flows = {
            (family, each): stack.enter_context(
                Connection(client, server.address(family), PORT, each, timeout=10)
            )
            for family in FAMILIES
            for each in PROTOCOLS
        }
        assert {flow.ask().server for flow in flows.values()} == {server.name}
        world.enforce(isolate(here.pod, **{direction: []}))
        with capture(client) as at_client, capture(server) as at_server:
            for (family, each), flow in flows.items():
                if each == "udp":
                    flow.socket.send(b"denied")
                    back = UDP(sport=PORT, dport=flow.source_port) / b"denied"
                    send_raw(server, ip_header(server.address(family), client.address(family)) / back)
                else:
                    flow.socket.send(b"\0\0\0\6denied")
            for tap in (at_client, at_server):
                assert tap.next(lambda packet: b"denied" in bytes(packet), SILENCE) is None
        world.enforce()
        for family in FAMILIES:
            assert flows[family, "udp"].ask(b"again").payload == b"again"
            assert flows[family, "tcp"].socket.recv(1)


def test_errors_and_fragments_of_allowed_flows_pass_and_other_packets_do_not(world, here):
    allowed = [{"protocol": "UDP", "port": port} for port in (PORT, 7)]
    world.enforce(isolate(here.pod, ingress=[{"ports": allowed}], egress=[{"ports": allowed}]))
    for family in FAMILIES:
        pod, remote = here.pod.address(family), here.remote.address(family)
        assert ask(here.remote, pod, PORT, "udp", bytes(5000), timeout=10).payload == bytes(5000)
        assert outcome(here.remote, pod, 7, "udp", timeout=10) == "refused"
        assert outcome(here.pod, remote, 7, "udp", timeout=10) == "refused"
        with capture(here.pod) as tap, Connection(here.remote, pod, PORTS[1], "udp") as denied:
            denied.socket.send(b"denied" * 900)
            header = (
                ip_header(remote, pod) / IPv6ExtHdrDestOpt()
                if family == 6
                else ip_header(remote, pod, options=b"\1" * 4)
            )
            for transport in (UDP(sport=999, dport=PORTS[1]), TCP(sport=999, dport=PORT, flags="A")):
                send_raw(here.remote, header / transport / b"denied")
            here.remote.run("sh", "-c", f"ping -c1 -W0.01 -p {b'denied'.hex()} {pod} || true")
            assert tap.next(lambda packet: b"denied" in bytes(packet), SILENCE) is None


def test_a_new_pod_is_filtered_from_its_first_packet_and_its_address_keeps_no_rule(world, here):
    world.enforce(objects.network_policy("new", {"name": "new"}, policyTypes=["Ingress", "Egress"]))
    pod = world.pod(here.node, "new", labels={"name": "new"})
    try:
        knocks = probes(pod, here.remote.addresses) + probes(here.neighbour, pod.addresses)
        check(denied=knocks)
        pod.labels = {}
        world.lab.apply(pod.manifest())
        world.settle()
        check(allowed=knocks)
    finally:
        world.remove_pod(pod)


def test_a_denial_is_told_by_flows_trace_and_metrics(world, here):
    service = world.service(here.pod)
    world.enforce(isolate(here.pod, "told", ingress=[{"from": [{"podSelector": named(here.remote)}]}]))
    check(denied=probes(here.neighbour, service.ips, SERVICE_PORT))
    policy = "NetworkPolicy default/told"

    def records():
        found = [record for record in denials(here.node) if record.get("policy") == policy]
        return len(found) >= 4 and found

    found = eventually(records)
    assert len(found) == 4
    for record in found:
        assert (record["verdict"], record["dropReason"]) == ("dropped", "policy_denied")
        assert (record["source"]["pod"], record["backend"]["pod"]) == (here.neighbour.name, here.pod.name)
        assert (record["destination"]["service"], record["direction"]) == (service.name, "egress")
    assert "denied:default/told" in here.node.dpctl("flows", "--denied").stdout
    assert total(samples(here.node, "policy_denials_total", policy=policy, mode="enforce")) >= 4

    for client, verdict in ((here.neighbour, "deny"), (here.remote, "allow")):
        (step,) = steps(trace(here.node, client.address(4), here.pod.address(4), PORT), "policy")
        assert (step["direction"], step["action"], step["policy"]) == ("ingress", verdict, policy)
        assert step["computed"] == (query(here.node, "status")["backend"] == "netlink")
    assert step["rule"] == "ingress[0]"


def check_both_ends_are_audited(world, pairs):
    world.enforce(
        *(isolate(client, f"from-{client.name}", egress=[]) for client, _ in pairs),
        *(isolate(server, f"to-{server.name}", ingress=[]) for _, server in pairs),
    )
    for client, server in pairs:
        check(allowed=probes(client, server.addresses))

        def has_both(node=client.node):
            counts = Counter(each["policy"] for each in denials(node) if each.get("audit"))
            assert counts[egress] == counts[ingress] == 4, counts  # noqa: B023
            return True

        egress, ingress = (
            f"NetworkPolicy default/{name}" for name in (f"from-{client.name}", f"to-{server.name}")
        )
        eventually(has_both)
        found = trace(client.node, client.address(6), server.address(6), PORT)
        assert [(step["direction"], step["action"]) for step in steps(found, "policy")] == [
            ("egress", "audit"),
            ("ingress", "audit"),
        ]


def test_policy_holds_without_an_agent_and_follows_the_flag(world):
    pairs = [(world.client, world.neighbour), (world.remote, world.pods[3])]
    knocks = [probe for client, server in pairs for probe in probes(client, server.addresses)]
    world.enforce(*(isolate(server, f"for-{server.name}", ingress=[]) for _, server in pairs))
    try:
        for node in world.nodes:
            node.stop_agent(SIGKILL)
        check(denied=knocks)
        for node in world.nodes:
            node.start_agent("--network-policy=audit", wait=False)
        for node in world.nodes:
            node.wait_until_ready()
        check(allowed=knocks)
        for client, server in pairs:
            policy = f"NetworkPolicy default/for-{server.name}"

            def audited(node=client.node, policy=policy):
                found = [each for each in denials(node) if each.get("audit")]
                return [(each["verdict"], each["policy"]) for each in found] == [("forwarded", policy)] * 4

            eventually(audited)
            assert total(samples(client.node, "policy_denials_total", policy=policy, mode="audit")) >= 4
            found = trace(client.node, client.address(6), server.address(6), PORT)
            assert (found["verdict"], steps(found, "policy")[0]["action"]) == ("forwarded", "audit")
        check_both_ends_are_audited(world, pairs)
        restart(world.nodes, "--network-policy=off")
        check(allowed=knocks)
        assert "policy" not in world.n2.run("nft", "list tables")
    finally:
        restart(world.nodes)
    check(denied=knocks)


@pytest.mark.long
def test_no_denied_packet_passes_a_restart_or_a_change_of_backend(world):
    world.enforce(*(isolate(pod, f"for-{pod.name}", ingress=[]) for pod in (world.client, world.remote)))
    with ExitStack() as stack:
        taps = [stack.enter_context(capture(pod)) for pod in (world.client, world.remote)]
        ends = [
            stack.enter_context(Connection(client, server.address(family), PORT, "udp")).socket
            for client, server in ((world.neighbour, world.client), (world.pods[3], world.remote))
            for family in FAMILIES
        ]
        for backends in (world.backends, reversed(world.backends), world.backends):
            for node, backend in zip(world.nodes, backends, strict=True):
                restart([node], f"--backend={backend}", wait=False)

            def knock_until_ready():
                for end in ends:
                    end.send(b"denied")
                return all(node.is_ready() for node in world.nodes)

            eventually(knock_until_ready, 120)
        for tap in taps:
            assert tap.next(lambda packet: b"denied" in bytes(packet), SILENCE) is None
