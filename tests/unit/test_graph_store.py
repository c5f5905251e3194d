"""The store of the service map: bounded, exact, and lasting."""

import random
import sqlite3
from contextlib import closing

import msgspec
import pytest

from control.agent.graph.store import KEPT_SECONDS, GraphStore
from control.graph_edges import OTHER_OUTSIDE, OTHER_UNKNOWN, Counts, Edge, End
from dataplane.limits import Limits

START = 1_800_000_000 - 1_800_000_000 % 3600
SMALL = Limits(graph_edges=64)
WEB, DB = End("shop", "Deployment/web"), End("shop", "StatefulSet/db", "db")


def edge(source=WEB, destination=DB, port=80):
    return Edge(source, destination, "forwarded", "TCP", port)


def one(when=START):
    return Counts(connections=1, bytes=100, last_seen=when)


def connections(store, since=0):
    return {msgspec.json.decode(text, type=Edge): counts.connections for text, counts in store.read(since)}


@pytest.fixture
def store(tmp_path):
    with closing(GraphStore(tmp_path / "graph", SMALL, START)) as opened:
        yield opened


def test_a_day_of_sums_is_kept_in_few_rows_and_outlives_the_agent(store, tmp_path):
    for now in range(START, START + 30 * 3600, 60):
        store.add({edge(): one(now)})
        if now % 300 == 0:
            store.age(now)
    with (
        closing(GraphStore(tmp_path / "graph", SMALL, now)) as again,
        closing(sqlite3.connect(tmp_path / "graph")) as raw,
    ):
        assert again.since == START
        assert connections(again, now - 299) == {edge(): 5}
        assert 60 <= connections(again, now - 3599)[edge()] < 70
        assert 24 * 60 <= connections(again, now - 24 * 3600 + 1)[edge()] <= 25 * 60
        assert raw.execute("SELECT count(*) FROM sums").fetchone()[0] < 60


def test_an_edge_is_listed_exactly_if_it_was_seen_since_then_and_goes_after_a_day(store):
    store.add({edge(port=1): one(START + 10), edge(port=2): one(START + 20)})
    store.age(START + 5 * 3600)
    assert list(connections(store, START + 15)) == [edge(port=2)]
    store.age(START + KEPT_SECONDS + 15)
    assert list(connections(store)) == [edge(port=2)]


def test_outside_clients_a_scanner_and_a_crawler_leave_room_for_the_others(store):
    scanner, crawler = End("shop", "Pod/scanner"), End("shop", "Pod/crawler")
    store.add({edge(End(ip=f"192.0.2.{number}")): one() for number in range(200)})
    store.add({edge(scanner, port=port): one() for port in range(1, 201)})
    store.add({edge(crawler, End(dns=f"{number}.example")): one() for number in range(200)})
    store.add({edge(): one(), edge(crawler): one()})
    found = connections(store)
    assert found[edge()] == found[edge(crawler)] == 1
    assert found[edge(OTHER_OUTSIDE)] == 192
    assert (
        found[Edge(scanner, OTHER_UNKNOWN, "forwarded")]
        == found[Edge(crawler, OTHER_OUTSIDE, "forwarded")]
        == 192
    )


@pytest.mark.parametrize("seed", range(3))
def test_whatever_comes_the_total_is_exact_the_size_bounded_and_the_busy_edge_kept(store, seed):
    chance, made = random.Random(seed), 0
    for now in range(START, START + 3 * 3600, 90):
        ends = [End("ci", f"Job/{chance.randrange(500)}"), End(ip=f"192.0.2.{chance.randrange(250)}"), WEB]
        batch = {
            edge(chance.choice(ends[:2]), chance.choice(ends), chance.randrange(9)): one(now)
            for _ in range(20)
        }
        store.add(batch | {edge(): one(now)})
        store.age(now)
        made += len(batch) + 1
        found = connections(store)
        assert (sum(found.values()), len(found) <= SMALL.graph_edges) == (made, True)
    assert found[edge()] == 120


def test_a_file_of_another_version_or_with_damage_is_refused_as_such(tmp_path):
    (tmp_path / "damaged").write_bytes(b"not a database" * 100)
    with closing(sqlite3.connect(tmp_path / "later")) as later:
        later.execute("PRAGMA user_version = 2")
    for name in ("damaged", "later"):
        with pytest.raises(sqlite3.DatabaseError) as raised:
            GraphStore(tmp_path / name, SMALL, START)
        assert raised.type is sqlite3.DatabaseError
