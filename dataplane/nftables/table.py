"""Writing the table, and knowing whether it still is what was written."""

import logging

from dataplane.errors import DataplaneError
from dataplane.nftables.command import run_nft
from dataplane.nftables.ruleset import TABLE, keeper, picker, skeleton
from dataplane.nftables.watch import Watch

log = logging.getLogger(__name__)

DELETION = f"add table {TABLE}\ndelete table {TABLE}\n"  # adding first, so that it may be missing


def check_support() -> None:
    """Have the kernel judge every kind of rule that we use, without keeping any."""
    run_nft(DELETION + skeleton() + picker(1) + keeper(1), check_only=True)


class Table:
    """`chains` are declarations of shared chains. Each stays until the table is next replaced."""

    def __init__(self) -> None:
        self._watch: Watch | None = None  # only while the table is known to be right
        self._chains: set[str] = set()

    def is_intact(self) -> bool:
        self._check_writers(expected=0)
        return self._watch is not None

    def replace(self, chains: set[str], elements: str) -> None:
        self._distrust()  # which also spares the kernel a notification for each element
        run_nft(DELETION + skeleton() + "".join(sorted(chains)) + elements)
        self._chains, self._watch = set(chains), Watch()

    def change(self, chains: set[str], commands: str) -> None:
        """Only for a table that is intact. After a failure it no longer is."""
        if not (script := "".join(sorted(chains - self._chains)) + commands):
            return
        try:
            run_nft(script)
        except DataplaneError as error:
            log.warning("cannot change the table %s, so it will be replaced: %s", TABLE, error)
            self._distrust()
        else:
            self._chains |= chains
            self._check_writers(expected=1)

    def _check_writers(self, expected: int) -> None:
        if self._watch is None:
            return
        news = self._watch.news()
        if news.writers > expected:
            log.warning("someone changed the table %s, so it will be replaced", TABLE)
            self._distrust()
        elif news.incomplete and not expected:  # our own change may well overflow the socket
            log.info("nftables changed too much to follow, so the table %s will be replaced", TABLE)
            self._distrust()

    def _distrust(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None
