"""How often expired entries are deleted."""

import pytest

from dataplane.nftables.reaper import Pace


def rounds(pace, seconds, entries, ended_per_second=0):
    ticks = range(seconds.start * 8, seconds.stop * 8)
    return sum(pace.is_due(tick / 8, entries, ended_per_second // 8) for tick in ticks)


@pytest.mark.parametrize(
    ("entries", "ended_per_second", "expected"), [(0, 0, 0), (200_000, 0, 5), (200_000, 50_000, 40)]
)
def test_the_pace_follows_the_churn_and_not_the_size(entries, ended_per_second, expected):
    pace = Pace()
    rounds(pace, range(10), entries, ended_per_second)
    assert rounds(pace, range(10, 20), entries, ended_per_second) == expected


def test_a_burst_hurries_it_before_any_entry_has_expired():
    pace = Pace()
    rounds(pace, range(10), 0)
    assert rounds(pace, range(10, 14), 50_000) == 16
