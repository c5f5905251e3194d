import time

import pytest

from tests.harness.faults.pressure import nodes_with_flood
from tests.harness.faults.storm import DEADLY, SURVIVABLE

pytestmark = pytest.mark.long


def test_the_nodes_weather_every_fault(storm, pytestconfig):
    """Memory is judged in the first half, where the same agents live through every round."""
    seconds, began = pytestconfig.getoption("fault_seconds"), time.monotonic()
    print(f"\nTo replay: make test-faults SEED={storm.seed} DURATION={seconds}")

    def rounds(faults, until):
        storm.round(faults)
        while time.monotonic() < began + until:
            storm.round(faults)

    def growth():
        return [
            f"{node.name}: {line}"
            for node, usage in storm.resource_usage().items()
            for line in usage.growth_since(warm[node])
        ]

    storm.round(SURVIVABLE)
    # A flood fills the agent's bounded caches only when its flows end and get their records.
    storm.wait_until_none(lambda: nodes_with_flood(storm))
    warm = storm.resource_usage()
    rounds(SURVIVABLE, until=seconds / 2)
    storm.wait_until_none(growth)
    rounds(DEADLY + SURVIVABLE if storm.is_long else DEADLY, until=seconds)

    exchanges = sum(probe.exchanges for probe in storm.allowed.probes)
    print(f"{exchanges} exchanges, {storm.forbidden.sent} forbidden datagrams, {dict(storm.churn.steps)}")
    assert storm.struck.keys() == {*DEADLY, *SURVIVABLE}
