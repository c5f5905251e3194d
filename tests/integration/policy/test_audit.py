"""Audit for one policy: it changes no verdict, and records what it would deny."""

from itertools import count

import pytest

from control.lab import objects
from control.lab.traffic import Connection, eventually
from tests.harness.agents import http_get, problem
from tests.harness.plugin import Plugin
from tests.harness.policy.world import PORTS, audited, check, denials, probes
from tests.harness.probes import steps, trace
from tests.harness.world import PORT

NUMBERS = count()
EVERYONE = [{"namespaces": {}}]


def only(pod):
    return {"pods": {"namespaceSelector": {}, "podSelector": {"matchLabels": {"name": pod.name}}}}


def recorded(node, policy):
    return [each for each in denials(node) if each.get("policy", "").endswith(policy["metadata"]["name"])]


@pytest.mark.parametrize(
    "kind",
    [
        "namespaced",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("cluster", "admin", "baseline")),
    ],
)
def test_what_it_would_deny_passes_and_is_recorded_once_beside_enforced_policies(world, here, kind):
    name, denying = (
        f"tried-{next(NUMBERS)}",
        {"subject": only(here.pod), "ingress": [{"action": "Deny", "from": EVERYONE}]},
    )
    tried = {
        "namespaced": objects.network_policy(name, {"name": here.pod.name}),
        "cluster": objects.cluster_policy(name, "Admin", 1, **denying),
        "admin": objects.admin_policy(name, 1, **denying),
        "baseline": objects.baseline_policy(**denying),
    }[kind]
    before = len(recorded(here.node, tried))
    world.enforce(audited(tried), objects.network_policy("closed", {"name": here.neighbour.name}))
    check(
        allowed=probes(here.remote, here.pod.addresses), denied=probes(here.remote, here.neighbour.addresses)
    )
    found = eventually(lambda: len(records := recorded(here.node, tried)[before:]) >= 4 and records)
    assert [(each["verdict"], each["audit"]) for each in found] == [("forwarded", True)] * 4
    traced = trace(here.node, here.remote.address(4), here.pod.address(4), PORT)
    assert (traced["verdict"], [step["action"] for step in steps(traced, "policy")]) == (
        "forwarded",
        ["audit"],
    )
    assert "deny (audit)" in here.node.dpctl("policies", "--pod", here.pod.name).stdout
    assert f'mode="audit",policy="{found[0]["policy"]}"}} 4' in http_get(here.node, "/metrics")[1]


def test_its_rules_that_allow_open_nothing(world, here):
    closed = objects.network_policy("closed", {"name": here.pod.name}, policyTypes=["Ingress", "Egress"])
    opening = objects.network_policy("open", policyTypes=["Ingress", "Egress"], ingress=[{}], egress=[{}])
    accepting = objects.cluster_policy(
        "open",
        "Admin",
        1,
        ingress=[{"action": "Accept", "from": EVERYONE}],
        egress=[{"action": "Accept", "to": EVERYONE}],
    )
    world.enforce(closed, audited(opening), audited(accepting))
    check(
        allowed=probes(here.neighbour, here.remote.addresses),
        denied=[*probes(here.remote, here.pod.addresses), *probes(here.pod, here.remote.addresses)],
    )


def test_impact_lists_what_would_be_denied_until_a_change_allows_it(world, here):
    def impact():
        found = Plugin.on(world.nodes).json("policy", "impact", "--namespace=default")["denials"]
        return {
            (each["destination"]["workload"], each["port"], each["direction"], each["connections"])
            for each in found
            if each["source"].get("workload") == f"Pod/{client.name}"
        }

    def policy(*ports):
        rules = [{"ports": [{"port": each}]} for each in ports]
        return objects.network_policy("tried", {"name": client.name}, policyTypes=["Egress"], egress=rules)

    client = world.pod(here.node, name := f"tried-{next(NUMBERS)}", labels={"name": name})
    with Connection(client, here.remote.address(4), PORT) as lasting:
        lasting.ask()
        world.enforce(audited(policy()))
        lasting.ask()
        check(
            allowed=[
                each for each in probes(client, here.remote.addresses, PORTS[1]) if each.protocol == "tcp"
            ]
        )
        server = f"Pod/{here.remote.name}"
        eventually(lambda: impact() == {(server, PORT, "egress", 1), (server, PORTS[1], "egress", 2)})
        world.enforce(audited(policy(PORT)))
        assert impact() == {(server, PORTS[1], "egress", 2)}
        world.enforce(policy(PORT))
        assert impact() == set()
        lasting.ask()
        check(denied=probes(client, here.remote.addresses, PORTS[1]))
    world.remove_pod(client)


def test_a_misspelt_mode_is_named_and_the_policy_enforced(world):
    policy = objects.network_policy("typo")
    policy["metadata"]["annotations"] = {"dataplane-agent/mode": "audti"}
    world.enforce(policy)
    assert "is 'audti', and must be audit or enforce" in problem(world.n1, "default/typo")
    check(denied=probes(world.remote, world.client.addresses))
