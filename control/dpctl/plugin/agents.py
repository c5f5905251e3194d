"""Asks the agents of many nodes at once, and keeps track of those that do not answer."""

import sys
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

from control.dpctl.client import Agent, Chunks
from dataplane.errors import DataplaneError
from dataplane.problems import some_of

T = TypeVar("T")

Discover = Callable[[], Mapping[str, Agent]]
"""Finds the agents that there are now, by their nodes' names."""

_AT_ONCE = 256


class AbsentAgent(Agent):
    """Stands for an agent that is known not to answer."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self._reason = reason

    def send(self, request: bytes, timeout: float) -> Chunks:
        raise DataplaneError(self._reason)


class Agents:
    """The agents that one command asks. `missing` has the reason for each node that has failed it.

    `chosen` narrows them to some nodes.
    """

    def __init__(
        self, discover: Discover, chosen: Iterable[str] = (), *, shows_progress: bool = False
    ) -> None:
        self.discover, self._shows_progress = discover, shows_progress
        self.everyone = discover()
        if unknown := set(chosen) - self.everyone.keys():
            raise DataplaneError(f"no agent runs on {some_of(unknown)}, only on {some_of(self.everyone)}")
        self.nodes = sorted(set(chosen) or self.everyone)
        self.missing: dict[str, str] = {}

    @property
    def is_whole(self) -> bool:
        """Whether every node was asked, and has answered."""
        return len(self.nodes) == len(self.everyone) and not self.missing

    def each(self, work: Callable[[Agent], T]) -> dict[str, T]:
        """Do the same with every chosen node's agent."""
        return self.on(self.nodes, lambda node: work(self.everyone[node]))

    def on(self, nodes: Iterable[str], work: Callable[[str], T]) -> dict[str, T]:
        """Do `work` for these nodes in parallel, and give the results in the order of the nodes' names.

        A node that has failed once is not waited for again.
        """
        results, pool = {}, ThreadPoolExecutor(_AT_ONCE)
        try:
            futures = {pool.submit(work, node): node for node in nodes if node not in self.missing}
            self._show_progress(f"Asking {len(futures)} nodes")
            for done, future in enumerate(as_completed(futures), 1):
                try:
                    results[futures[future]] = future.result()
                except DataplaneError as error:
                    self.missing[futures[future]] = str(error)
                self._show_progress(f"Asked {done} of {len(futures)} nodes")
        finally:
            self._show_progress("")
            pool.shutdown(wait=False, cancel_futures=True)
        return dict(sorted(results.items()))

    def first(self, work: Callable[[Agent], T]) -> tuple[str, T]:
        """Do `work` with the first chosen agent that answers at all, and give its node too."""
        for node in self.nodes:
            if self.on([node], lambda node: self.everyone[node].ask("own-node")):
                return node, work(self.everyone[node])
        raise DataplaneError("\n".join(self.complaints()))

    def complaints(self) -> list[str]:
        """A line for each reason why nodes did not answer."""
        nodes_by_reason: dict[str, list[str]] = {}
        for node, reason in sorted(self.missing.items()):
            nodes_by_reason.setdefault(reason, []).append(node)
        return [f"no answer from {', '.join(nodes)}: {reason}" for reason, nodes in nodes_by_reason.items()]

    def _show_progress(self, text: str) -> None:
        if self._shows_progress:
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
