"""Turns the counters of our tables into totals of drops."""

from collections import Counter
from collections.abc import Mapping

from dataplane.drops.rules import RATE_LIMITED, rule_id_in
from dataplane.kernel.netfilter import readback
from dataplane.observation import DROP_REASONS, Totals


class DropCounters:
    """Running totals of one table's counters, which go on growing when someone deletes the table."""

    def __init__(self, table: str) -> None:
        self._table = table
        self._last: dict[str, int] = {}
        self._totals: dict[str, int] = {}
        self._discounts = Counter[str]()

    def discount(self, name: str) -> None:
        """Takes a packet off a counter's next growth, so that the total never falls."""
        self._discounts[name] += 1

    def read(self) -> dict[str, int]:
        """Returns packets by counter name.

        A policy rule's total is forgotten when its counter leaves the table.
        """
        now = readback.counters(self._table)
        for name, count in now.items():
            last = self._last.get(name, 0)
            growth = count - last if count >= last else count
            discount = self._discounts.pop(name, 0)
            self._totals[name] = self._totals.get(name, 0) + max(growth - discount, 0)
            if discount > growth:
                self._discounts[name] = discount - growth
        if now:
            self._totals = {
                name: n for name, n in self._totals.items() if name in now or not rule_id_in(name)
            }
        self._last = now
        return dict(self._totals)


def denials_among(counts: Mapping[str, int]) -> dict[int, int]:
    """Returns the denied packets by rule id, from packets by counter name."""
    return {rule_id: count for name, count in counts.items() if count and (rule_id := rule_id_in(name))}


def with_counts(totals: Totals, counts: Counter[str], overflows: int = 0) -> Totals:
    """Adds a policy table's counters, and the records that its log has lost."""
    return totals._replace(
        drops=_sum(totals.drops, {reason: counts[reason] for reason in DROP_REASONS if counts[reason]}),
        lost=_sum(totals.lost, {"rate_limit": counts[RATE_LIMITED], "buffer_full": overflows}),
        denials=Counter(totals.denials) + Counter(denials_among(counts)),
    )


def _sum(some: Mapping[str, int], more: Mapping[str, int]) -> dict[str, int]:
    return {name: some.get(name, 0) + more.get(name, 0) for name in {**some, **more}}
