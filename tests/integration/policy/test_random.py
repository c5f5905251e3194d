"""Random policies: real probes and `dpctl trace` against the evaluator."""

from collections import defaultdict

import pytest

from control.dpctl.client import LocalAgent
from control.lab.traffic import eventually
from tests.harness.lab.name_server import address_records, look_up, name_server
from tests.harness.policy.evaluator import ConnectionAttempt, Evaluator
from tests.harness.policy.scenario import NAMES, PolicyScenario
from tests.harness.policy.world import PORTS, PolicyProbe, answered
from tests.harness.probes import steps, trace

pytestmark = pytest.mark.long

TRACED = 10


def wait_until_known(pod, name, address):
    agent, namespace = LocalAgent(pod.node.state_dir), pod.manifest()["metadata"]["namespace"]
    eventually(lambda: address in agent.ask("given-addresses", namespace=namespace).get(name, ()))


@pytest.fixture(scope="module")
def looked_up(policy_world):
    """Each pod has looked up some names, which lead to the outside, to nodes and to pods."""
    world, found = policy_world, defaultdict(set)
    hosts = [world.internet, *(each.addresses for each in (*world.nodes, *world.pods))]
    addresses = {
        name: [each for host in (hosts[0], *hosts[1 + n :: 3]) for each in host.values()]
        for n, name in enumerate(NAMES)
    }
    records = [
        each for name in NAMES for each in address_records(name.removesuffix(".test"), addresses[name])
    ]
    with name_server(world.lab, records):
        world.settle()
        for number, pod in enumerate(world.pods):
            for name, family in (
                (name, family) for name in NAMES[number % 3 :: 2] for family in world.families
            ):
                given = look_up(pod, name, family)
                for address in given:
                    found[pod.address(family), address].add(name)
                wait_until_known(pod, name, given[0])
        yield found


def cases(world, family, services):
    """A probe, and the connection that policy is to see."""
    ways = [(pod, server.address(family)) for pod in world.pods for server in (*world.pods, *world.nodes)]
    ways += [(pod, world.internet[family]) for pod in world.pods]
    ways += [(node, pod.address(family)) for node in world.nodes for pod in world.pods]
    for protocol in ("tcp", "udp"):
        for client, address in ways:
            for port in PORTS if address != client.address(family) else ():
                seen = ConnectionAttempt(client.address(family), address, protocol.upper(), port)
                yield PolicyProbe(client, address, port, protocol), seen
        for client in world.pods:
            for server, service in services.items():
                seen = ConnectionAttempt(
                    client.address(family), server.address(family), protocol.upper(), PORTS[0]
                )
                yield PolicyProbe(client, service.ips[family], 80, protocol), seen


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(40 if metafunc.config.getoption("exhaustive") else 2))


def test_traffic_and_traces_agree_with_the_specifications(world, looked_up, seed):
    scenario, verdicts = PolicyScenario(seed), set()
    services = {pod: world.service(pod) for pod in (world.client, world.remote)}
    for step in range(4):  # labels and policies change in turn, so that each meets the other in force
        if step == 0 or step % 2:
            world.lab.apply(*(subjects := scenario.subjects(world)))
            world.settle()
        if step % 2 == 0:
            world.enforce(*(policies := scenario.policies()))
        evaluator = Evaluator([*subjects, *policies], looked_up)
        if_enforced = Evaluator([*subjects, *policies], looked_up, with_audited=True)
        for family in world.families:
            seen = dict(cases(world, family, services))
            allowed = {probe for probe, connection in seen.items() if evaluator.allows(connection)}
            if wrong := answered(seen, allowed) ^ allowed:
                lines = (f"{'dropped' if p in allowed else 'passed'}: {p} {seen[p]}" for p in list(wrong)[:9])
                pytest.fail("\n".join([f"step {step}", *lines, *map(str, (*subjects, *policies))]))
            verdicts |= {probe in allowed for probe in seen}
            audits = [probe for probe in seen if probe in allowed and not if_enforced.allows(seen[probe])]
            for probe in (*scenario.sample(list(seen), TRACED), *audits[:: len(audits) // TRACED + 1]):
                # Only a pod's own node knows what it has looked up.
                is_named = (seen[probe].source, seen[probe].destination) in looked_up
                for node in [probe.client.node] if is_named else world.nodes:
                    found = trace(node, seen[probe].source, *probe[1:])
                    assert found["reason"] == (None if probe in allowed else "policy_denied"), found
                    is_audited = any(step["action"] == "audit" for step in steps(found, "policy"))
                    assert probe not in allowed or is_audited == (probe in audits), found
    assert verdicts == {True, False}
