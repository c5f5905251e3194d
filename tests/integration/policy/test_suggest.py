"""`policy suggest`, held against real connections. tests/system/cluster has the walk under real kubelets."""

import pytest
import yaml

from control.lab import objects
from control.lab.traffic import eventually
from tests.harness.lab.name_server import address_records, look_up, name_server
from tests.harness.plugin import Plugin
from tests.harness.policy.world import FAMILIES, PORTS, PolicyProbe, check, probes
from tests.harness.probes import outcome
from tests.harness.world import SERVICE_PORT

CLOSED_PORT = 9


def replica(world, node, app, namespace="shop"):
    labels = {"app": app, "release": "v1", "pod-template-hash": "5d4f8"}
    return world.pod(node, namespace=namespace, labels=labels, controller=f"ReplicaSet/{app}-5d4f8")


def enforced(policy):
    return {**policy, "metadata": {**policy["metadata"], "annotations": {}}}


def test_the_suggestion_allows_what_was_seen_and_denies_the_rest(world):
    plugin, (n1, n2) = Plugin.on(world.nodes), world.nodes
    carts, dbs = ([replica(world, node, app) for node in world.nodes] for app in ("cart", "db"))
    idle, monitor = replica(world, n1, "idle"), replica(world, n2, "monitor", "tools")
    db, front = world.service(*dbs), world.service(carts[1])
    seen = [
        *(probe for cart in carts for probe in probes(cart, db.ips, SERVICE_PORT)),
        *(PolicyProbe(cart, address) for cart in carts for address in world.internet.values()),
        *(PolicyProbe(monitor, address) for each in dbs for address in each.addresses.values()),
        *(
            PolicyProbe(host, n1.address(f), front.node_port)
            for host in (world.outside, dbs[1])
            for f in FAMILIES
        ),
    ]
    unseen = [
        *probes(idle, db.ips, SERVICE_PORT),
        *probes(monitor, carts[0].addresses),
        *probes(carts[0], world.remote.addresses),
        *probes(carts[0], world.internet, PORTS[1]),
        *probes(dbs[0], world.internet),
    ]
    with name_server(world.lab, address_records("api", world.internet.values())):
        world.settle()
        for cart in carts:
            for family in FAMILIES:
                look_up(cart, "api.test", family)
        check(allowed=seen)
        assert outcome(carts[0], dbs[0].address(4), CLOSED_PORT, timeout=5) == "refused"
        # One that is enforced must not be put under audit by a suggestion of the same name.
        world.enforce(existing := objects.network_policy("default-deny", {"app": "none"}, namespace="shop"))
        text = eventually(
            lambda: "9/TCP" in (found := plugin.output("policy", "suggest", "-n", "shop")) and found, 20
        )
        policies = list(yaml.safe_load_all(text))
        assert [each["metadata"]["name"] for each in policies] == [
            "shop-cart-domains",
            "allow-cart",
            "allow-db",
            "default-deny-2",
        ]
        assert policies[0]["spec"]["egress"][0]["to"] == [{"domainNames": ["api.test"]}]
        assert policies[2]["spec"]["podSelector"] == {"matchLabels": {"app": "db"}}
        comment = " ".join(line[2:] for line in text.splitlines() if line.startswith("#"))
        assert "no server has accepted them: shop/Deployment/cart to shop/Deployment/db 9/TCP" in comment
        assert "No connection needs a rule for Deployment/idle" in comment

        world.enforce(existing, *policies)
        check(allowed=seen)
        assert plugin.json("policy", "impact", "-n", "shop")["denials"] == []
        check(allowed=unseen)
        eventually(lambda: "tools/Deployment/monitor" in plugin.output("policy", "impact", "-n", "shop"))

        world.enforce(existing, *map(enforced, policies))
        check(allowed=seen, denied=unseen)
        assert look_up(idle, "api.test", 4) == look_up(carts[0], "api.test", 4, tcp=True)
    for pod in (*carts, *dbs, idle, monitor):
        world.remove_pod(pod)


@pytest.mark.parametrize(
    ("arguments", "code", "words"), [((), 2, "--namespace"), (("-n", "typo"), 1, "typo has no pods")]
)
def test_it_needs_a_namespace_with_pods(world, arguments, code, words):
    done = Plugin.on(world.nodes).run("policy", "suggest", *arguments)
    assert (done.returncode, done.stdout, words in done.stderr) == (code, "", True), done.stderr
