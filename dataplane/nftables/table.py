"""Writes the Service table, and knows whether it still is what was written."""

import logging
from contextlib import suppress

from dataplane.errors import DataplaneError
from dataplane.kernel.netfilter.command import run_nft
from dataplane.kernel.netfilter.rewrite import rewrite
from dataplane.kernel.netfilter.syntax import deletion_of
from dataplane.kernel.netfilter.table_monitor import TableMonitor
from dataplane.kernel.tags import SERVICE_TABLE_NAME
from dataplane.limits import Limits
from dataplane.nftables.ruleset.names import TABLE
from dataplane.nftables.ruleset.services import affinity_update_chain, random_choice_chain
from dataplane.nftables.ruleset.skeleton import skeleton
from dataplane.nftables.ruleset.timeouts import tcp_timeouts

log = logging.getLogger(__name__)

DELETION = deletion_of(TABLE)


def supported_timeouts(tcp_idle_seconds: int, limits: Limits) -> dict[str, int]:
    """Has the kernel check every kind of rule that we use, without keeping any.

    Returns the TCP timeouts for our flows, or none if the kernel has only those of the whole node.
    """

    def check(timeouts: dict[str, int]) -> dict[str, int]:
        run_nft(
            DELETION + skeleton(timeouts, limits) + random_choice_chain(1) + affinity_update_chain(1),
            check_only=True,
        )
        return timeouts

    with suppress(DataplaneError):
        return check(tcp_timeouts(tcp_idle_seconds))
    return check({})


class ServiceTable:
    """The table `inet dataplane` in the kernel.

    The methods' `chains` are declarations of the chains that frontends share. Each stays until the table is
    next replaced.
    """

    def __init__(self, timeouts: dict[str, int], monitor: TableMonitor, limits: Limits) -> None:
        self._skeleton, self._monitor = skeleton(timeouts, limits), monitor
        self._chains: set[str] = set()

    def is_intact(self) -> bool:
        return self._monitor.is_intact(SERVICE_TABLE_NAME)

    def replace(self, chains: set[str], elements: str) -> None:
        """Writes the whole table in one transaction. Open flows keep their timeouts."""
        with self._monitor.replacing(SERVICE_TABLE_NAME):
            rewrite(SERVICE_TABLE_NAME, self._skeleton, "".join(sorted(chains)) + elements)
        self._chains = set(chains)

    def change(self, chains: set[str], commands: str) -> None:
        """Runs `commands` on a table that is intact. After a failure it no longer is."""
        if not (script := "".join(sorted(chains - self._chains)) + commands):
            return
        try:
            with self._monitor.changing(SERVICE_TABLE_NAME):
                run_nft(script)
        except DataplaneError as error:
            log.warning("cannot change the table %s, so it will be replaced: %s", TABLE, error)
        else:
            self._chains |= chains
