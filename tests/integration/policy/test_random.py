"""Random policies: real probes and `dpctl trace` against the evaluator."""

import pytest

from tests.harness.policy.evaluator import ConnectionAttempt, Evaluator
from tests.harness.policy.scenario import PolicyScenario
from tests.harness.policy.world import PORTS, PolicyProbe, answered
from tests.harness.probes import trace

pytestmark = pytest.mark.long

TRACED = 10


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


def test_traffic_and_traces_agree_with_the_specifications(world, seed):
    scenario, verdicts = PolicyScenario(seed), set()
    services = {pod: world.service(pod) for pod in (world.client, world.remote)}
    for step in range(4):  # labels and policies change in turn, so that each meets the other in force
        if step == 0 or step % 2:
            world.lab.apply(*(subjects := scenario.subjects(world)))
            world.settle()
        if step % 2 == 0:
            world.enforce(*(policies := scenario.policies()))
        evaluator = Evaluator([*subjects, *policies])
        for family in world.families:
            seen = dict(cases(world, family, services))
            allowed = {probe for probe, connection in seen.items() if evaluator.allows(connection)}
            if wrong := answered(seen, allowed) ^ allowed:
                lines = (f"{'dropped' if p in allowed else 'passed'}: {p} {seen[p]}" for p in list(wrong)[:9])
                pytest.fail("\n".join([f"step {step}", *lines, *map(str, (*subjects, *policies))]))
            verdicts |= {probe in allowed for probe in seen}
            for probe in scenario.sample(list(seen), TRACED):
                for node in world.nodes:
                    found = trace(node, seen[probe].source, *probe[1:])
                    assert found["reason"] == (None if probe in allowed else "policy_denied"), found
    assert verdicts == {True, False}
