"""The sums of a node's edges over the last day, in an SQLite file that outlives the agent."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import replace

from control.graph_edges import OTHER_OUTSIDE, OTHER_UNKNOWN, Counts, Edge, End
from dataplane import overflows
from dataplane.limits import Limits

KEPT_SECONDS = 25 * 3600

_VERSION = 1
_NEWEST_BUCKET_SECONDS = 60
# Past each age, sums are merged into buckets of that many seconds.
_OLDER_BUCKETS = ((15 * 60, 600), (2 * 3600, 3600))
_SHARES = 8

_COLUMNS = ", ".join(Counts._fields)
_SUMMED, _TIMES = Counts._fields[:-2], Counts._fields[-2:]
_TOTALS = ", ".join([*(f"sum({name})" for name in _SUMMED), *(f"max({name})" for name in _TIMES)])
_ADD_ON_CONFLICT = "ON CONFLICT DO UPDATE SET " + ", ".join(
    [
        *(f"{name} = {name} + excluded.{name}" for name in _SUMMED),
        *(f"{name} = max({name}, excluded.{name})" for name in _TIMES),
    ]
)
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE recording (since INTEGER);
    CREATE TABLE edges (id INTEGER PRIMARY KEY, edge BLOB);
    CREATE TABLE sums (id, bucket, {_COLUMNS}, PRIMARY KEY (id, bucket)) WITHOUT ROWID;
    PRAGMA user_version = {_VERSION};
"""
_decode_edge = msgspec.json.Decoder(Edge).decode


class GraphStore:
    """A bounded table of edges, each with its sums by time. One thread may use it at a time.

    No connection goes uncounted for lack of room: it is counted in a coarser edge. Methods raise
    sqlite3.Error, after which the store must be opened anew. Times are in seconds since 1970.
    """

    def __init__(self, path: Path, limits: Limits, now: int) -> None:
        self._limits, self._share = limits, limits.graph_edges // _SHARES
        self._database = database = sqlite3.connect(path, check_same_thread=False)
        try:
            # The folder is in memory, and a reboot empties it anyway.
            database.executescript(
                "PRAGMA synchronous = OFF; PRAGMA cache_size = -256; PRAGMA temp_store = MEMORY"
            )
            if not (version := database.execute("PRAGMA user_version").fetchone()[0]):
                database.executescript(f"{_SCHEMA} INSERT INTO recording VALUES ({now:d}); COMMIT")
            elif version != _VERSION:
                raise sqlite3.DatabaseError(f"it has version {version}, and this agent reads only {_VERSION}")
            (self.since,) = database.execute("SELECT min(since) FROM recording").fetchone()
            self._index_edges()
        except sqlite3.Error:
            database.close()
            raise

    def close(self) -> None:
        self._database.close()

    def add(self, sums: Mapping[Edge, Counts]) -> None:
        with self._database:
            fitted: dict[tuple[int, int], Counts] = {}
            for edge, counts in sums.items():
                place = self._id_for(edge), counts.last_seen - counts.last_seen % _NEWEST_BUCKET_SECONDS
                fitted[place] = counts.plus(fitted[place]) if place in fitted else counts
            self._database.executemany(
                f"INSERT INTO sums VALUES (?, ?{', ?' * len(Counts._fields)}) {_ADD_ON_CONFLICT}",
                ((*place, *counts) for place, counts in fitted.items()),
            )
            if len(self._ids) > self._limits.graph_edges:
                self._evict_idlest()

    def read(self, since: int) -> list[tuple[bytes, Counts]]:
        """The edges seen since then, as JSON, with the sums of every bucket in which they were."""
        rows = self._database.execute(
            f"SELECT edge, {_TOTALS} FROM sums JOIN edges USING (id) WHERE last_seen >= ? GROUP BY sums.id",
            [since],
        )
        return [(edge, Counts(*counts)) for edge, *counts in rows]

    def age(self, now: int) -> None:
        """Merge old buckets into wider ones, and drop what is older than a day."""
        with self._database as database:
            database.execute("DELETE FROM sums WHERE last_seen < ?", [now - KEPT_SECONDS])
            for age, width in _OLDER_BUCKETS:
                narrow = f"FROM sums WHERE bucket < {now - age:d} AND bucket % {width}"
                database.execute(
                    f"INSERT INTO sums SELECT id, bucket - bucket % {width}, {_TOTALS} {narrow} "
                    f"GROUP BY 1, 2 {_ADD_ON_CONFLICT}"
                )
                database.execute(f"DELETE {narrow}")
            if database.execute("DELETE FROM edges WHERE id NOT IN (SELECT id FROM sums)").rowcount:
                self._index_edges()

    def _index_edges(self) -> None:
        try:
            rows = self._database.execute("SELECT id, edge FROM edges")
            self._ids: dict[Edge, int] = {_decode_edge(edge): number for number, edge in rows}
        except (msgspec.DecodeError, TypeError) as error:
            raise sqlite3.DatabaseError(f"it holds a damaged edge: {error}") from None
        self._held = Counter(map(_holder_of, self._ids))

    def _id_for(self, edge: Edge) -> int:
        """The id of the edge, or of a coarser one if its source has used its share of the room."""
        *finer, coarsest = edge, *_coarser(edge)
        for each in finer:
            if each in self._ids:
                return self._ids[each]
            if self._held[_holder_of(each)] < self._share:
                return self._insert(each)
        return self._ids.get(coarsest) or self._insert(coarsest)

    def _insert(self, edge: Edge) -> int:
        cursor = self._database.execute("INSERT INTO edges (edge) VALUES (?)", [msgspec.json.encode(edge)])
        number = self._ids[edge] = cursor.lastrowid or 0
        self._held[_holder_of(edge)] += 1
        return number

    def _evict_idlest(self) -> None:
        """Make an eighth of the room free, by counting the longest idle edges as between unknown ends."""
        flag = self._limits.flag("graph_edges")
        overflows.note(
            "graph_edges", f"the service map is full, so its idlest edges lose their names; raise {flag}"
        )
        edges = {number: edge for edge, number in self._ids.items() if edge != _unknown(edge)}
        by_age = self._database.execute(
            "SELECT id FROM sums GROUP BY id ORDER BY max(last_seen), id"
        ).fetchall()
        excess = len(self._ids) - self._limits.graph_edges + self._share
        for number in [number for (number,) in by_age if number in edges][:excess]:
            heir = _unknown(edges[number])
            self._move(number, self._ids.get(heir) or self._insert(heir))
        self._index_edges()

    def _move(self, number: int, heir: int) -> None:
        self._database.execute(
            f"INSERT INTO sums SELECT ?, bucket, {_COLUMNS} FROM sums WHERE id = ? {_ADD_ON_CONFLICT}",
            [heir, number],
        )
        for table in ("sums", "edges"):
            self._database.execute(f"DELETE FROM {table} WHERE id = ?", [number])


def _is_outside(end: End) -> bool:
    return bool(end.ip or end.dns) and not end.service


def _holder_of(edge: Edge) -> tuple[End | None, bool]:
    """Whose share an edge counts against. Outside clients have one together, and any other source two."""
    return None if _is_outside(edge.source) else edge.source, _is_outside(edge.destination)


def _coarser(edge: Edge) -> Iterator[Edge]:
    if _is_outside(edge.source):
        yield (edge := replace(edge, source=OTHER_OUTSIDE))
    other = OTHER_OUTSIDE if _is_outside(edge.destination) else OTHER_UNKNOWN
    yield _between(edge.source, other, edge)


def _unknown(edge: Edge) -> Edge:
    return _between(OTHER_UNKNOWN, OTHER_UNKNOWN, edge)


def _between(source: End, destination: End, edge: Edge) -> Edge:
    """An edge with these ends, and with those fields of `edge` that have few values."""
    return replace(
        edge,
        source=source,
        destination=destination,
        protocol=None,
        port=None,
        policy=None,
        direction=None,
        node_port=None,
    )
