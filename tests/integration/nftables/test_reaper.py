"""How often expired entries are deleted."""

import socket

import pytest

from control.lab.traffic import eventually
from dataplane.kernel.netfilter import conntrack, nfnetlink
from dataplane.nftables.conntrack.garbage import CollectionSchedule, GarbageCollector

pytestmark = pytest.mark.long


def rounds(pace, seconds, entries, ended_per_second=0):
    ticks = range(seconds.start * 8, seconds.stop * 8)
    return sum(pace.is_due(tick / 8, entries, ended_per_second // 8) for tick in ticks)


@pytest.mark.parametrize(
    ("entries", "ended_per_second", "expected"), [(0, 0, 0), (200_000, 0, 5), (200_000, 50_000, 40)]
)
def test_the_pace_follows_the_churn_and_not_the_size(entries, ended_per_second, expected):
    pace = CollectionSchedule()
    rounds(pace, range(10), entries, ended_per_second)
    assert rounds(pace, range(10, 20), entries, ended_per_second) == expected


def test_a_burst_hurries_it_before_any_entry_has_expired():
    pace = CollectionSchedule()
    rounds(pace, range(10), 0)
    assert rounds(pace, range(10, 14), 50_000) == 16


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_few_known_entries_are_reaped_without_a_walk(node, backend, monkeypatch, address):
    def begin_flow(seconds):
        node.set_sysctls({"netfilter/nf_conntrack_udp_timeout": str(seconds)})
        with node.socket(6 if ":" in address else 4, socket.SOCK_DGRAM) as sender:
            sender.bind((address, 0))
            sender.sendto(b"?", sender.getsockname())

    reaper, walks, dump = GarbageCollector(), [], nfnetlink.dump
    monkeypatch.setattr(nfnetlink, "dump", lambda *request: walks.append(request) or dump(*request))
    begin_flow(seconds=600)
    reaper.reap()
    lasting = conntrack.count()
    begin_flow(seconds=1)
    reaper.reap()
    assert len(walks) == 2
    eventually(lambda: reaper.reap() or conntrack.count() == lasting)
    assert len(walks) == 2
