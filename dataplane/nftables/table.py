"""Writing the table, and knowing whether it still is what was written."""

import logging
import re
from contextlib import suppress

from dataplane.errors import DataplaneError
from dataplane.nftables import readback
from dataplane.nftables.command import run_nft
from dataplane.nftables.ruleset import TABLE, keeper, picker, skeleton, tcp_policy
from dataplane.nftables.watch import Watch

log = logging.getLogger(__name__)

DELETION = f"add table {TABLE}\ndelete table {TABLE}\n"  # adding first, so that it may be missing


_PLAIN_NAME = re.compile(r"\w+", re.ASCII)


def supported_policy(tcp_idle_seconds: int) -> dict[str, int]:
    """Have the kernel judge every kind of rule that we use, without keeping any.

    Gives the TCP timeouts for our flows, or none if the kernel has only those of the whole node.
    """

    def check(policy: dict[str, int]) -> dict[str, int]:
        run_nft(DELETION + skeleton(policy) + picker(1) + keeper(1), check_only=True)
        return policy

    with suppress(DataplaneError):
        return check(tcp_policy(tcp_idle_seconds))
    return check({})


def _clearing() -> str:
    """The commands that leave the table only its counters and timeout policies."""
    sets = list(filter(_PLAIN_NAME.fullmatch, all_sets := readback.set_names()))
    chains = list(filter(_PLAIN_NAME.fullmatch, all_chains := readback.chain_names()))
    if not chains or (sets, chains) != (all_sets, all_chains):
        return DELETION
    return "".join(
        [
            f"add table {TABLE}\nflush table {TABLE}\n",
            # Older kernels hold on to a chain until the elements that jump to it are deleted themselves.
            *(f"flush map {TABLE} {name}\n" for name in ("pickers", "keepers")),
            *(f"delete set {TABLE} {name}\n" for name in sets),
            *(f"delete chain {TABLE} {name}\n" for name in chains),
        ]
    )


class Table:
    """`chains` are declarations of shared chains. Each stays until the table is next replaced."""

    def __init__(self, policy: dict[str, int]) -> None:
        self._skeleton = skeleton(policy)
        self._watch: Watch | None = None  # only while the table is known to be right
        self._chains: set[str] = set()

    def is_intact(self) -> bool:
        self._check_writers(expected=0)
        return self._watch is not None

    def replace(self, chains: set[str], elements: str) -> None:
        """Open flows lose their timeout policy with its table, so that is deleted only if it must be."""
        self._distrust()  # which also spares the kernel a notification for each element
        content, clearing = self._skeleton + "".join(sorted(chains)) + elements, _clearing()
        try:
            run_nft(clearing + content)
        except DataplaneError:
            if clearing == DELETION:
                raise
            run_nft(DELETION + content)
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
