"""A quiet node sweeps little of its flow table, and still finds every flow that ends."""

import random

import pytest

from dataplane.ebpf import sweep as module
from dataplane.ebpf.sweep import Sweeper
from tests.harness.bpf.rig import ADDRESSES
from tests.harness.bpf.senders import flood

PART = 16


@pytest.fixture
def sweep_once(rig, monkeypatch):
    """Gives the number of slots looked at."""
    monkeypatch.setattr(module, "_ROUNDS_BETWEEN_WHOLE_SWEEPS", 10**9)
    rig.datapath.maps["flow_cursor"].put(0, 0)
    sweeper, sizes, real = Sweeper(rig.datapath, most_records=PART), [], module.sweep
    monkeypatch.setattr(module, "sweep", lambda path, slots: sizes.append(len(slots)) or real(path, slots))

    def run():
        sizes.clear()
        sweeper.run(lambda: None)
        return sum(sizes)

    assert run() > rig.datapath.maps["flows"].capacity
    return run


def test_only_the_parts_in_use_are_swept(rig, sweep_once):
    assert sweep_once() == PART
    list(flood(rig, ADDRESSES[4], range(1000, 1003)))
    assert [sweep_once() for _ in range(3)] == [2 * PART] * 3


@pytest.mark.parametrize("burst", [PART, 9 * PART])
def test_each_ended_flow_goes_in_the_next_sweep(rig, sweep_once, burst):
    """The cursor goes round several times, and meets flows that last. A large burst takes extra slots."""
    chance, ports = random.Random(1), iter(range(1000, 60000))
    for _ in range(3200 // burst):
        list(flood(rig, ADDRESSES[4], [next(ports) for _ in range(chance.choice([0, 1, 3, burst]))]))
        slots = {slot for slot, _ in rig.entries("flows")}
        ended = {slot for slot in slots if slot % 37 and chance.random() < 0.7}
        for slot in ended:
            rig.age(slot, seconds=1000)
        sweep_once()
        assert {slot for slot, _ in rig.entries("flows")} == slots - ended


def test_a_cursor_that_has_gone_right_round_does_not_pass_for_one_that_stood_still(rig, sweep_once):
    maps = rig.datapath.maps
    list(flood(rig, ADDRESSES[4], range(1000, 1000 + maps["flows"].capacity)))
    assert maps["flow_cursor"].get(0) == 0
    for slot, _ in rig.entries("flows"):
        rig.age(slot, seconds=1000)
    sweep_once()
    assert rig.entries("flows") == []
