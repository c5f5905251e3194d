import random

import pytest

from dataplane import overflows
from dataplane.claims import Claims
from dataplane.ebpf.backend_sets import RunAllocator


@pytest.mark.parametrize("seed", range(5))
def test_runs_never_overlap_and_all_room_comes_back(seed):
    chance, taken = random.Random(seed), [range(10, 20), range(50, 51)]
    allocator = RunAllocator(200, taken)
    for _ in range(1000):
        if taken and chance.random() < 0.45:
            allocator.free(taken.pop(chance.randrange(len(taken))))
            continue
        length = chance.randrange(1, 30)
        used = {index for run in taken for index in run}
        fits = any(used.isdisjoint(range(start, start + length)) for start in range(201 - length))
        run = allocator.allocate(length)
        assert bool(run) == fits
        if run:
            assert len(run) == length and run.stop <= 200 and used.isdisjoint(run)
            taken.append(run)
    for run in taken:
        allocator.free(run)
    assert allocator.allocate(200) == range(200)


@pytest.mark.parametrize("seed", range(5))
def test_claims_depend_on_no_order_and_report_every_change(seed):
    chance, claims = random.Random(seed), Claims(rank=lambda value: value // 2)
    asked, mirrored = {}, {}
    for _ in range(500):
        owner = chance.choice("abcd")
        asked[owner] = {key: chance.randrange(1, 6) for key in chance.sample(range(6), chance.randrange(4))}
        changes = claims.set(owner, asked[owner])
        assert all(mirrored.get(key) != value for key, value in changes.items())
        mirrored = {key: value for key, value in (mirrored | changes).items() if value}
        ranked = sorted(
            (value // 2, name, key, value) for name, own in asked.items() for key, value in own.items()
        )
        assert mirrored == claims.winners() == {key: value for *_, key, value in reversed(ranked)}


def test_a_watched_counter_that_dips_is_no_overflow():
    watched = overflows.OverflowCounter("dipping", "never said")
    for total in (0, -1, 0):
        watched.update(total)
    assert overflows.counts()["dipping"] == 0
