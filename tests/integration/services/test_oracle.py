"""Real kube-proxy is the oracle: on random Services, each backend must do what it does."""

import pytest
import yaml

from tests.harness.services.observation import DROPPED, REFUSED, observe
from tests.harness.services.scenario import HOSTS, make_scenario
from tests.harness.services.worlds import Stage, in_stages

pytestmark = pytest.mark.long

QUICK_SEEDS, SEEDS = range(2), range(20)
PODS = ("client", "neighbour", "remote", "third")

each_seed = pytest.mark.parametrize("seed", SEEDS)


def is_quick(item, _stage):
    return item.callspec.params["seed"] in QUICK_SEEDS


@pytest.fixture(scope="session")
def oracle(worlds):
    """What kube-proxy does with a seed, above the reference plugins."""
    known = {}

    def consult(seed):
        if seed not in known:
            world = worlds.get(None, Stage.KUBE_PROXY_ALONE)
            world.withdraw_services()
            known[seed] = observe(world, make_scenario(seed, world))
        return known[seed]

    return consult


@pytest.fixture
def expected(oracle, seed):
    return oracle(seed)


@each_seed
@in_stages(Stage.KUBE_PROXY_ALONE)
def test_the_scenario_draws_every_kind_of_outcome_from_kube_proxy(expected, setting):
    outcomes = list(expected.plain.values())
    assert REFUSED in outcomes and DROPPED in outcomes
    assert any(isinstance(found, set) and len(found) > 1 for found in outcomes)
    assert affinity_faults(expected) == {}


@each_seed
@in_stages(Stage.AGENT_ALONE)
def test_the_agent_does_what_kube_proxy_does(expected, world, seed):
    scenario = make_scenario(seed, world)
    found = observe(world, scenario, expected)
    faults = affinity_faults(found) | {
        probe: f"{found.plain[probe]}, but kube-proxy: {theirs}"
        for probe, theirs in expected.plain.items()
        if not agree(probe, found.plain[probe], theirs)
    }
    if faults:
        lines = [f"{probe}: {fault}" for probe, fault in faults.items()]
        first = yaml.safe_dump_all(scenario.objects_of(next(iter(faults)).service), default_flow_style=None)
        pytest.fail("\n".join([*lines, "The first of these Services:", first]), pytrace=False)


def affinity_faults(observation):
    return {
        probe: f"{answers} with affinity, and {observation.plain[probe]} without"
        for probe, answers in observation.sticky.items()
        if len(answers) != 1 or not answers <= observation.plain[probe]
    }


def agree(probe, ours, theirs):
    """But for the intended differences that docs/guide/services.md lists."""
    if (ours, theirs, probe.client) == (REFUSED, DROPPED, "n1") and probe.frontend in (
        "external",
        "balancer",
    ):
        return not probe.usable  # kube-proxy lets the node's own packets to these addresses leave
    if isinstance(ours, str) or isinstance(theirs, str):
        return ours == theirs
    unmasqueraded = {(server, probe.client) for server, _ in theirs if may_see_the_client(probe, server)}
    return dict(ours).keys() == dict(theirs).keys() and ours <= theirs | unmasqueraded


def may_see_the_client(probe, server):
    """No masquerade where replies come back without it."""
    backend = server.partition(":")[0]
    entrance = probe.frontend if probe.frontend in HOSTS else HOSTS[probe.client] or "n1"
    if backend in (probe.client, "outside"):
        return False
    return HOSTS[backend] == entrance or (probe.client in PODS and HOSTS[probe.client] == entrance)
