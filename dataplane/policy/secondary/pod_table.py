"""Keeps one pod's policy table equal to the desired state. It works in the calling thread's namespace."""

import logging
import socket
from collections import Counter
from collections.abc import Callable, Mapping

from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter import readback
from dataplane.kernel.netfilter.command import run_nft
from dataplane.limits import Limits
from dataplane.policy.group_roles import GroupRoles
from dataplane.policy.secondary.open_sockets import track_open_connections
from dataplane.policy.secondary.pod_denials import PodDenials
from dataplane.policy.secondary.pod_rules import AlwaysAllowed, is_writable, of_interfaces
from dataplane.policy.spec import DELETION, TABLE, TABLE_NAME, TableSpec, replacement, transactions
from dataplane.policy_state import Memberships, PolicyState, Subject

log = logging.getLogger(__name__)


class PodTable:
    """The table `inet dataplane_policy` in one pod's namespace.

    After a failed change, or anyone else's transaction in the namespace, the table is replaced whole.
    """

    def __init__(
        self, always_allowed: AlwaysAllowed, limits: Limits, report: Callable[[bytes, Counter[str]], None]
    ) -> None:
        self._always_allowed, self._limits, self._report = always_allowed, limits, report
        self._written: TableSpec | None = None
        self._subjects: Mapping[str | int, Subject] = {}
        self._roles, self._audit = GroupRoles(()), False
        self._generation = 0
        self._denials: PodDenials | None = None

    def write(
        self,
        subjects: Mapping[str, Subject],
        state: PolicyState,
        memberships: Memberships,
    ) -> None:
        """Brings the table up to date with `subjects`, by interface name. Without any, there is no table."""
        written = self._written
        if self._denials:
            self._report(*self._denials.take())
        if not subjects:
            self._denials = self._written = None
            if readback.table_is_present(TABLE_NAME):
                run_nft(DELETION)
            return
        identified = _identified(subjects)
        if state.audit != self._audit or readback.generation() != self._generation:
            written = None
        if written and identified == self._subjects:
            spec = written
            repeats = self._roles.may_revoke(memberships) and self._roles.may_grant(memberships)
        else:
            spec = of_interfaces(identified, self._always_allowed, state.audit, self._limits)
            repeats = self._roles.may_grant(memberships)
            self._roles = GroupRoles(subjects.values())
        if not (
            written and self._change(transactions(written, spec, state.groups, memberships, repeats=repeats))
        ):
            self._replace(spec, state)
        self._written, self._subjects, self._audit = spec, identified, state.audit
        if self._denials and spec is not written:
            rules = (rule for subject in subjects.values() for rule in subject.rules)
            self._denials.audited_rules = {rule.id for rule in rules if rule.is_audited}

    def invalidate(self) -> None:
        """Makes the next `write` replace the table, after one has failed or was left out."""
        self._written = None

    def _change(self, scripts: list[str]) -> bool:
        try:
            for script in scripts:
                run_nft(script)
                self._generation += 1
        except DataplaneError as error:
            log.warning("cannot change a pod's table %s, so it will be replaced: %s", TABLE, error)
            return False
        return True

    def _replace(self, spec: TableSpec, state: PolicyState) -> None:
        if is_first := not readback.table_exists(TABLE_NAME):
            track_open_connections()
        scripts = replacement(spec, state.groups, repeats=not is_first)
        self._generation = readback.generation() + len(scripts)
        for script in scripts:
            run_nft(script)
        self._denials = PodDenials(state.audit)


def _identified(subjects: Mapping[str, Subject]) -> dict[str | int, Subject]:
    """Keys the subjects by interface name, or, once it exists, by index if nft cannot write the name."""
    needs_indexes = not all(map(is_writable, subjects))
    indexes = {name: index for index, name in socket.if_nameindex()} if needs_indexes else {}
    return {
        name if is_writable(name) else indexes[name]: subject
        for name, subject in sorted(subjects.items())
        if is_writable(name) or name in indexes
    }
