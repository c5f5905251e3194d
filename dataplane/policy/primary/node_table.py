"""Keeps the node's policy table equal to the desired state."""

import logging
from collections.abc import Callable, Mapping

from dataplane.addresses import Network
from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.sets import quoted_link
from dataplane.kernel.netfilter.table_monitor import TableMonitor
from dataplane.kernel.nlmsg import text
from dataplane.limits import Limits
from dataplane.policy.group_roles import GroupRoles
from dataplane.policy.names.address_sets import AddressSets
from dataplane.policy.names.tap import tap_spec
from dataplane.policy.primary.labels import PolicyLabels
from dataplane.policy.primary.node_rules import LINKS, NodeRules, of_generation
from dataplane.policy.spec import DELETION, TABLE, TABLE_NAME, TableSpec, replacement, transactions
from dataplane.policy_state import Memberships, PolicyChanges, PolicyState, Subject
from dataplane.problems import Problems

log = logging.getLogger(__name__)

_LARGE_SCRIPT = 20_000  # characters


def read_links() -> set[str]:
    """Returns the pod links that the kernel's table has rules for."""
    return {text(element.key) for element in readback.elements_of(LINKS, TABLE_NAME)}


class PolicyTable:
    """The table `inet dataplane_policy` in the node's namespace.

    If a change fails, or someone else writes, the table is replaced whole.
    `read_counters` is called before and after a replacement, which zeroes the counters.
    """

    def __init__(
        self,
        monitor: TableMonitor,
        problems: Problems,
        limits: Limits,
        read_counters: Callable[[], object],
        learned: AddressSets,
    ) -> None:
        self._learned, self._limits = learned, limits
        self._tapped_servers = learned.servers
        self._monitor, self._read_counters = monitor, read_counters
        self._state: PolicyState | None = None
        self._rules, self._labels = NodeRules(limits), PolicyLabels(problems)
        self._subjects: dict[str, Subject] = {}  # those with rules
        self._wanted = TableSpec()
        self._roles = GroupRoles(())
        self._written: TableSpec | None = None
        self._label: int | None = None
        self._is_absent = False
        self._pod_cidrs: tuple[Network, ...] = ()

    def set_pod_cidrs(self, cidrs: tuple[Network, ...]) -> None:
        """Notes the pod CIDRs.

        They reach the kernel with the next update, so before any pod that uses them.
        """
        if cidrs != self._pod_cidrs:
            self._pod_cidrs, self._written = cidrs, None

    def update(self, changes: PolicyChanges) -> None:
        for link in changes.subjects:
            quoted_link(link)
        state = self._state = self._state or PolicyState()
        former = self._subjects, state.audit
        state.apply(changes)
        self._subjects = {link: each for link, each in state.subjects.items() if any(each.rulesets)}
        self._learned.follow(state, changes.subjects)
        if has_new_rules := _rules_of(*former) != _rules_of(self._subjects, state.audit):
            self._wanted = self._rules.of_subjects(self._subjects, state.audit)
            self._roles = GroupRoles(self._subjects.values())
        if state.audit != former[1]:
            self._written = None
        self._commit(state, changes.groups, has_new_rules or self._roles.may_revoke(changes.groups))

    def maintain(self) -> None:
        """Repairs the table. What an earlier agent left stays until the first update."""
        if self._state:
            can_be_labelled = self._label is None and self._labels.has_free()
            self._commit(self._state, {}, self.taps_other_servers or can_be_labelled)

    @property
    def taps_other_servers(self) -> bool:
        """Whether the DNS servers have changed since the table was written."""
        return bool(self._wanted.name_lists) and self._tapped_servers != self._learned.servers

    def _commit(self, state: PolicyState, memberships: Memberships, renew: bool) -> None:
        """Brings the kernel up to date. With `renew`, every open connection is judged again."""
        written, self._written = self._written, None  # until it is known to have worked
        if not self._subjects:
            self._delete()
            self._learned.take_commands(())  # so that it knows that the sets are gone
            return
        self._is_absent = False
        if written and self._monitor.is_intact(TABLE_NAME):
            self._change(written, state, memberships, renew)
        if not (self._written and self._monitor.is_intact(TABLE_NAME)):
            self._replace(state)
        self._learned.send_early_packets()
        self._labels.reclaim(self._label)

    def _change(
        self,
        written: TableSpec,
        state: PolicyState,
        memberships: Memberships,
        renew: bool,
    ) -> None:
        spec = self._next_generation() if renew else written
        learned = self._learned.take_commands(written.name_lists & spec.name_lists)
        if renew or memberships:
            # A change that only denies more, or only less, gives any packet its old verdict or its new one.
            repeats = renew and (self._roles.may_grant(memberships) or not spec.has_elements_of(written))
            scripts = transactions(
                written, spec, state.groups, memberships, repeats=repeats, additions=learned
            )
        else:
            scripts = [learned] if learned else []
        try:
            for script in scripts:
                transaction = (
                    self._monitor.changing_in_bulk if len(script) > _LARGE_SCRIPT else self._monitor.changing
                )
                with transaction(TABLE_NAME):
                    run_nft(script)
        except DataplaneError as error:
            log.warning("cannot change the table %s, so it will be replaced: %s", TABLE, error)
        else:
            self._written = spec

    def _replace(self, state: PolicyState) -> None:
        self._written, spec = None, self._next_generation()
        self._read_counters()
        learned, exists = self._learned.take_commands(()), readback.table_exists(TABLE_NAME)
        with self._monitor.replacing(TABLE_NAME):
            for script in replacement(spec, state.groups, repeats=exists, additions=learned):
                run_nft(script)
        self._written = spec
        self._read_counters()

    def _delete(self) -> None:
        self._monitor.forget(TABLE_NAME)
        if not self._is_absent and readback.table_exists(TABLE_NAME):
            self._read_counters()
            with self._monitor.changing(TABLE_NAME):
                run_nft(DELETION)
            self._read_counters()
        self._is_absent = True

    def _next_generation(self) -> TableSpec:
        self._label = self._labels.take()
        spec = of_generation(self._label, self._pod_cidrs, learns=bool(self._wanted.name_lists))
        if self._wanted.name_lists:
            self._tapped_servers = self._learned.servers
            links = (link for link, subject in self._subjects.items() if subject.name_lists)
            spec.include(tap_spec(links, self._tapped_servers, self._limits))
        spec.include(self._wanted)
        return spec


def _rules_of(subjects: Mapping[str, Subject], audit: bool) -> object:
    return {link: subject.rulesets for link, subject in subjects.items()}, audit
