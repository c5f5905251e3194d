"""Policy for the flows that pass the node's stack, where another proxy carries the Services.

That proxy translates and masquerades between our hooks, so only netfilter sees both real ends.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dataplane.address_kinds import AddressKinds
from dataplane.drops.counters import DropCounters, with_counts
from dataplane.drops.log import DropLog
from dataplane.edge_table import EdgeTable
from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter.table_monitor import TableMonitor
from dataplane.limits import Limits
from dataplane.observation import Edges, Totals
from dataplane.policy.names.address_sets import AddressSets
from dataplane.policy.primary.node_table import PolicyTable
from dataplane.policy.spec import TABLE, TABLE_NAME
from dataplane.policy_state import PolicyChanges
from dataplane.problems import Problems
from dataplane.state import LocalNode

_BATCH = 2048


class StackPolicy:
    """Enforces policy in an nftables table, and reports its drops.

    Any thread may call `take_*`, `add_to` and `close`. While no pod has rules it needs no nftables.
    """

    def __init__(self, node: LocalNode, problems: Problems, limits: Limits) -> None:
        self._watch = TableMonitor()
        self.learned_addresses = AddressSets(problems, limits)
        self._table = PolicyTable(self._watch, problems, limits, self._read_counters, self.learned_addresses)
        self._counters, self._drop_log = DropCounters(TABLE_NAME), DropLog(problems)
        self._places = AddressKinds(node, {})
        self._edges = EdgeTable(limits.edges)
        self._lock, self._read_ahead = threading.Lock(), b""
        self._has_had_rules = self.is_in_force = False

    def set_node(self, node: LocalNode) -> None:
        self._table.set_pod_cidrs(node.pod_cidrs)
        self._places = AddressKinds(node, {})

    def update(self, changes: PolicyChanges) -> None:
        self._has_had_rules |= any(changes.subjects.values())
        self.is_in_force = False
        with self._writing():
            self._table.update(changes)
        self.is_in_force = True

    def watch(self, alert: Callable[[], None]) -> None:
        self._watch.alert(alert)
        self.learned_addresses.alert = alert

    def maintain(self) -> None:
        with self._writing():
            self._table.maintain()

    def take_records(self) -> bytes:
        with self._lock:
            records, self._read_ahead = self._read_ahead + self._read_drops(), b""
            return records

    def take_edges(self) -> Edges:
        with self._lock:
            return self._edges.take()

    def add_to(self, totals: Totals) -> Totals:
        with self._lock:
            if self.learned_addresses.is_in_use:  # only records tell which counted packets were no denials
                self._read_ahead += self._read_drops()
            overflows = self._drop_log.lost()
        return with_counts(totals, self._read_counters(), overflows)

    def close(self) -> None:
        with self._lock:
            self._drop_log.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._has_had_rules:
            self._drop_log.listen()
        try:
            yield
        except OSError as error:
            if self._has_had_rules:  # else it is a kernel without nftables, which has no table to remove
                raise DataplaneError(f"cannot write the table {TABLE}: {error}") from error

    def _read_drops(self) -> bytes:
        logged = self._drop_log.take(_BATCH, self._places)
        self._edges.add_drops(records := self.learned_addresses.without_early_denials(logged, self._counters))
        return records

    def _read_counters(self) -> Counter[str]:
        with self._lock:
            return Counter(self._counters.read() if self._has_had_rules else {})
