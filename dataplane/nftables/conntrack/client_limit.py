"""Keeps one client from taking all of conntrack.

`ct count` would walk a list for each new connection. So nothing is counted until the table is filling up,
and then only a sample: a listing comes in the order of a keyed hash.
"""

import time
from collections import Counter
from collections.abc import Callable, Collection
from ipaddress import ip_address
from itertools import islice

from dataplane import overflows
from dataplane.addresses import Address
from dataplane.kernel.netfilter import conntrack
from dataplane.kernel.netfilter.conntrack_events import (
    Entry,
    EntryDecoder,
)
from dataplane.kernel.netfilter.syntax import FAMILIES
from dataplane.nftables.ruleset.names import TABLE

_NEARLY_FULL = 0.75
_SAMPLE_SIZE, _SAMPLE_SECONDS = 4096, 0.5
_MOST_CLIENTS = 64
_HOLD_SECONDS = 60  # outlasts a restart, and frees the client if the agent stays away


class ClientLimiter:
    """Finds the clients that hold too much of conntrack, for the set `over_share`.

    The observer's thread calls `check`, and the thread that writes the table calls `take_commands`.
    """

    def __init__(self) -> None:
        self.alert: Callable[[], None] = lambda: None
        self._decoder = EntryDecoder(0)
        self._over: frozenset[Address] = frozenset()
        self._written: frozenset[Address] = frozenset()
        self._sample_due = self._renewal_due = 0.0

    def check(self, entries: int, capacity: int, is_of_client: Callable[[Entry], bool]) -> None:
        """Samples conntrack if it is nearly full, and calls `alert` when there are new commands."""
        over: list[Address] = []
        if 0 < _NEARLY_FULL * capacity <= entries:
            if time.monotonic() < self._sample_due:
                return
            self._sample_due = time.monotonic() + _SAMPLE_SECONDS
            sample = list(map(self._decoder.decode, islice(conntrack.all_messages(), _SAMPLE_SIZE)))
            over = clients_over_limit(sample, entries, capacity, is_of_client)
        if over:
            overflows.note(
                "conntrack_share",
                f"{over[0]} holds more of the kernel's conntrack table than remains free, so its new "
                "connections are dropped; raise net.netfilter.nf_conntrack_max if it needs that many",
            )
        if self._over != frozenset(over):
            self._over = frozenset(over)
            self.alert()

    def take_commands(self, *, for_new_table: bool = False) -> str:
        """Returns the commands that bring the set up to date, or renew its elements before they expire."""
        over, now = self._over, time.monotonic()
        if over == self._written and not (over and (for_new_table or now >= self._renewal_due)):
            return ""
        self._written, self._renewal_due = over, now + _HOLD_SECONDS / 3
        commands = [f"flush set {TABLE} over_share{family.version}\n" for family in FAMILIES]
        commands += [
            f"add element {TABLE} over_share{client.version} {{ {client} timeout {_HOLD_SECONDS}s }}\n"
            for client in over
        ]
        return "".join(commands)


def clients_over_limit(
    sample: Collection[Entry], entries: int, capacity: int, is_of_client: Callable[[Entry], bool]
) -> list[Address]:
    """Returns the clients that hold more entries than remain free, the largest first.

    Others' entries that are not assured count as free, since the kernel evicts those for a
    new one. Otherwise a flood from forged addresses would shut out every real client.
    """
    scale = entries / max(len(sample), 1)
    assured = sum(bool(entry.status & conntrack.ASSURED) for entry in sample)
    of_clients = list(filter(is_of_client, sample))
    held = Counter(entry.source for entry in of_clients)
    unassured = Counter(entry.source for entry in of_clients if not entry.status & conntrack.ASSURED)
    return [
        ip_address(client)
        for client, count in held.most_common(_MOST_CLIENTS)
        if count * scale > capacity - (assured + unassured[client]) * scale
    ]
