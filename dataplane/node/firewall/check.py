"""Naming the chains of others that drop what the node needs. No rule of ours could overrule them."""

import threading
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from dataplane.kernel.netfilter import readback
from dataplane.node.firewall import legacy, nft
from dataplane.node.firewall.needs import Blockage, forwarding_blockages, tunnel_blockages
from dataplane.node.firewall.rules import BaseChain
from dataplane.problems import Problems

LEGACY_TABLE_LISTS = {family.program: family.table_list for family in legacy.FAMILIES}

_FILTERING_TABLES = ("raw", "mangle", "filter", "security")
_SHARE_OF_A_CORE = 0.004
_SHORTEST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 300.0

Search = Callable[[list[BaseChain]], Iterable[Blockage]]


class ChainReader:
    """Reads the base chains of nftables and of legacy iptables.

    It reads nftables again only once that has changed, since kube-proxy can leave 100,000 chains to list.
    """

    def __init__(self, legacy_tables: Collection[str] = _FILTERING_TABLES) -> None:
        self._legacy_tables = legacy_tables
        self._generation: int | None = None
        self._chains: list[BaseChain] = []

    def read(self) -> list[BaseChain]:
        try:
            generation = readback.generation()
        except OSError:  # a kernel without nftables
            generation = None
        if generation != self._generation:
            self._chains, self._generation = nft.base_chains(), generation
        return self._chains + legacy.base_chains(self._legacy_tables)


def pod_blockages(chains: list[BaseChain]) -> list[Blockage]:
    return [*forwarding_blockages(chains), *tunnel_blockages(chains)]


class FirewallCheck:
    """Runs `search` over the firewall again and again, and reports what it finds as problems.

    It has a thread of its own, since large rulesets take long.
    """

    def __init__(self, problems: Problems, search: Search = pod_blockages) -> None:
        self._problems, self._search = problems, search
        self._thread = threading.Thread(target=self._watch, name="firewall", daemon=True)

    def run(self) -> None:
        """Start the thread, unless it is running."""
        if self._thread.ident is None:
            self._thread.start()

    def _watch(self) -> None:
        reader = ChainReader()
        while True:
            start = time.thread_time()
            with suppress(OSError):  # the rules changed while they were read
                self._problems.set(self, *(each.line for each in self._search(reader.read())))
            pause = (time.thread_time() - start) / _SHARE_OF_A_CORE
            time.sleep(min(max(pause, _SHORTEST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS))
