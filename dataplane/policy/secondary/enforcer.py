"""Keeps a policy table in each pod that has rules for a secondary interface."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from functools import partial
from pathlib import Path

from dataplane.drops.counters import with_counts
from dataplane.errors import DataplaneError
from dataplane.kernel import netns
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.command import run_nft
from dataplane.leftover import Leftover
from dataplane.limits import Limits
from dataplane.node.veth import Netns
from dataplane.observation import Totals
from dataplane.policy.secondary.pod_rules import AlwaysAllowed
from dataplane.policy.secondary.pod_table import PodTable
from dataplane.policy.spec import DELETION, TABLE, TABLE_NAME
from dataplane.policy_state import Memberships, PolicyChanges, PolicyState, Subject
from dataplane.problems import Problems


class SecondaryPolicy:
    """Writes the pods' tables, and collects what they deny.

    A subject's name is "<the pod's link on the node>/<the interface in the pod>". Nothing of a pod's is held
    open between calls, so a namespace ends with its pod.
    """

    def __init__(
        self, icmp_types: Set[int], icmpv6_types: Set[int], problems: Problems, limits: Limits
    ) -> None:
        self._always_allowed = AlwaysAllowed(icmp_types, icmpv6_types)
        self._problems, self._limits = problems, limits
        self._state = PolicyState()
        self._known: set[Netns] = set()
        self._wanted: dict[Netns, dict[str, Subject]] = {}
        self._tables: dict[Netns, PodTable] = {}  # where there is one, should be, or may be
        self._records: list[bytes] = []
        self._counts, self._counts_lock = Counter[str](), threading.Lock()

    def update(self, changes: PolicyChanges, namespaces: Mapping[str, Netns]) -> None:
        """Writes the tables that `changes` concern.

        `namespaces` holds every local pod's, by its link. What fails is tried again by `maintain`.
        """
        has_new_mode = changes.audit != self._state.audit
        self._state.apply(changes)
        former, self._wanted = self._wanted, _by_namespace(self._state.subjects, namespaces)
        unseen, self._known = set(namespaces.values()) - self._known, set(namespaces.values())
        concerned = {
            namespace
            for namespace in former.keys() | self._wanted.keys()
            if has_new_mode
            or (subjects := self._wanted.get(namespace, {})) != former.get(namespace)
            or any(not subject.groups.isdisjoint(changes.groups) for subject in subjects.values())
        }
        failures = [self._write(namespace, changes.groups) for namespace in concerned | unseen]
        if failure := next(filter(None, failures), None):
            raise DataplaneError(failure)

    def maintain(self) -> bytes:
        """Repairs the tables, and returns the records of what was denied since the last call."""
        for namespace in list(self._tables):
            self._write(namespace, {})
        records, self._records = self._records, []
        return b"".join(records)

    def add_to(self, totals: Totals) -> Totals:
        """Adds what the pods' tables had counted at the last `maintain`. Any thread may call it."""
        with self._counts_lock:
            counts = self._counts.copy()
        return with_counts(totals, counts)

    def _write(self, namespace: Netns, memberships: Memberships) -> str | None:
        """Writes one pod's table. Returns the error's text if that fails for a pod that is still there."""
        subjects = self._wanted.get(namespace, {})
        table = self._tables.pop(namespace, None) or self._new_table()
        failure = f"cannot {'enforce' if subjects else 'end'} policy in the namespace {namespace.path}"
        try:
            if namespace.is_reachable():
                with netns.entered(Path(namespace.path)):
                    table.write(subjects, self._state, memberships)
            elif subjects:
                table.invalidate()
                self._tables[namespace] = table
                self._problems.set((TABLE, namespace), f"{failure}: it is no longer there")
                return None
        except (DataplaneError, OSError) as error:
            table.invalidate()
            self._tables[namespace] = table
            self._problems.set((TABLE, namespace), failure := f"{failure}: {error}")
            return failure if namespace.is_reachable() else None
        self._problems.clear((TABLE, namespace))
        if subjects:
            self._tables[namespace] = table
        return None

    def _new_table(self) -> PodTable:
        return PodTable(self._always_allowed, self._limits, self._add_denials)

    def _add_denials(self, records: bytes, counts: Counter[str]) -> None:
        self._records.append(records)
        with self._counts_lock:
            self._counts.update(counts)


def leftovers(namespaces: Iterable[Netns]) -> Iterator[Leftover]:
    for namespace in filter(Netns.is_reachable, dict.fromkeys(namespaces)):
        with netns.entered(Path(namespace.path)):
            is_present = readback.table_is_present(TABLE_NAME)
        if is_present:
            yield Leftover("nftables table", f"{TABLE} in {namespace.path}", partial(_remove, namespace))


def _remove(namespace: Netns) -> None:
    if namespace.is_reachable():
        with netns.entered(Path(namespace.path)):
            run_nft(DELETION)


def _by_namespace(
    subjects: Mapping[str, Subject], namespaces: Mapping[str, Netns]
) -> dict[Netns, dict[str, Subject]]:
    found = defaultdict[Netns, dict[str, Subject]](dict)
    for name, subject in subjects.items():
        link, _, interface = name.partition("/")
        if link in namespaces and any(subject.rulesets):
            found[namespaces[link]][interface] = subject
    return dict(found)
