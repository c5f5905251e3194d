"""Sums of who talked to whom, for the traffic that no BPF program counts. bpf/lib/edges.h is its twin."""

from dataplane.addresses import NO_ADDRESS
from dataplane.observation import CLIENTS, RECORD, EdgeKey, Edges, EdgeSums, Record

_OUTSIDE = CLIENTS.index("outside")
_NO_KEY = EdgeKey(NO_ADDRESS, NO_ADDRESS, NO_ADDRESS, 0, 0, 0, 0, 0, 0, 0, 0)

Fields = tuple[bytes, bytes, bytes, int, int, int, int, int, int, int, int]
"""The fields of an EdgeKey. A plain tuple is quicker to make."""


class EdgeTable:
    """A bounded table of sums. It takes no lock.

    Past half of its room, outside clients lose their address. Past all of it, only the outcome is kept.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._sums: dict[Fields, list[int]] = {}

    def sums_of(self, key: Fields) -> list[int]:
        """The list to add to, in the order of EdgeSums' fields."""
        if (sums := self._sums.get(key)) is None:
            sums = self._sums.setdefault(self._fitted(EdgeKey(*key)), [0] * len(EdgeSums._fields))
        return sums

    def add_drops(self, records: bytes) -> None:
        for record in map(Record._make, RECORD.iter_unpack(records)):
            sums = self.sums_of(
                (
                    record.source, record.destination, record.backend, record.destination_port,
                    record.backend_port, record.protocol, record.client, record.outcome, record.drop_reason,
                    record.rule, False,
                )
            )  # fmt: skip
            sums[0] += 1
            sums[-2:] = record.started, record.started

    def take(self) -> Edges:
        taken, self._sums = self._sums, {}
        return [(EdgeKey(*key), EdgeSums(*sums)) for key, sums in taken.items()]

    def _fitted(self, key: EdgeKey) -> EdgeKey:
        if len(self._sums) >= self._capacity:
            return _NO_KEY._replace(client=key.client, outcome=key.outcome)
        if len(self._sums) >= self._capacity // 2 and key.client == _OUTSIDE:
            return key._replace(source=NO_ADDRESS)
        return key
