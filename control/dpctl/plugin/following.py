"""Follows the flow records of all nodes as they come, and gives each connection once."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import msgspec
from cachetools import TTLCache

from control.dpctl.output import Record
from control.dpctl.plugin.agents import Agents
from control.dpctl.plugin.cluster_flows import ClusterFlows, denials_for, locate_nodes
from control.dpctl.plugin.connections import Ends, Sighting, combined, group_by_connection
from control.flow_filter import FlowQuery
from dataplane.errors import DataplaneError

_TICK_SECONDS, _RETRY_SECONDS = 0.5, 2.0
_WAIT_FOR_OTHERS_SECONDS = 5.0  # by which one node may report later than another
_REMEMBERED, _REMEMBERED_SECONDS = 100_000, 300
_MOST_WAITING = 5000  # beyond which the nodes drop records, and say so


class Follower:
    """Streams from every chosen node, and from the next agent if one is replaced.

    `tell` gets what the user should know besides the records. It is called on the iterating thread.
    """

    def __init__(self, agents: Agents, query: FlowQuery, tell: Callable[[str], None]) -> None:
        self._agents, self._query, self._tell = agents, query, tell
        self._flows = ClusterFlows(agents)
        self._arrived: queue.Queue[Record | str] = queue.Queue(_MOST_WAITING)
        self._shown: TTLCache[Ends, list[Sighting]] = TTLCache(_REMEMBERED, _REMEMBERED_SECONDS)

    def start(self) -> list[Record]:
        """Begin to follow, and give the past connections that the query asks for."""
        for node in self._agents.nodes:
            threading.Thread(target=self._follow, args=(node,), daemon=True).start()
        return list(self._unshown(self._flows.ended_groups(self._query)))

    def records(self) -> Iterator[Record]:
        held: deque[tuple[float, Sighting]] = deque()
        while True:
            due = []
            for each in self._take_for(_TICK_SECONDS):
                if _may_lack_names(each):
                    held.append((time.monotonic() + _WAIT_FOR_OTHERS_SECONDS, each))
                else:
                    due.append(each)
            while held and held[0][0] <= time.monotonic():
                due.append(held.popleft()[1])
            if due := [each for each in due if not self._was_shown(each)]:
                yield from self._unshown(self._groups_of(due))

    def _groups_of(self, due: list[Sighting]) -> list[list[Sighting]]:
        if self._agents.missing:  # they may be back
            self._agents.missing.clear()
            with suppress(DataplaneError):
                self._agents.everyone = {**self._agents.everyone, **self._agents.discover()}
                self._flows.note_nodes(locate_nodes(self._agents))
        earlier = [
            seen
            for each in due
            for ends in (each.incoming, each.outgoing)
            for seen in self._shown.get(ends, ())
        ]
        groups = group_by_connection([*earlier, *self._flows.with_other_ends(due)])
        return [group for group in groups if self._query.wanted.passes(combined(group))]

    def _unshown(self, groups: list[list[Sighting]]) -> Iterator[Record]:
        for group in groups:
            is_new = not any(map(self._was_shown, group))
            for each in group:
                for ends in () if self._was_shown(each) else {each.incoming, each.outgoing}:
                    self._shown[ends] = [*self._shown.get(ends, [])[-8:], each]
            if is_new:
                yield combined(group)

    def _was_shown(self, sighting: Sighting) -> bool:
        return any(each.identity == sighting.identity for each in self._shown.get(sighting.incoming, ()))

    def _take_for(self, seconds: float) -> Iterator[Sighting]:
        deadline = time.monotonic() + seconds
        with suppress(queue.Empty):
            for _ in range(_MOST_WAITING):
                item = self._arrived.get(timeout=max(deadline - time.monotonic(), 0))
                if isinstance(item, str):
                    self._tell(item)
                elif "lost" in item:
                    for cause, count in item["lost"].items():
                        self._tell(f"missed {count} records of {item['node']} ({cause})")
                else:
                    yield Sighting(item)

    def _follow(self, node: str) -> None:
        query = FlowQuery(self._query.wanted, last=0, also=denials_for(self._query.wanted))
        is_lost = False
        while True:
            try:
                agent = self._agents.discover().get(node, self._agents.everyone[node])
                for line in agent.lines("follow-flows", **msgspec.to_builtins(query)):
                    if is_lost:
                        self._arrived.put(f"following {node} again")
                        is_lost = False
                    if line:
                        self._arrived.put(msgspec.json.decode(line))
            except DataplaneError as error:
                if not is_lost:
                    self._arrived.put(f"no records from {node} for now: {error}")
                is_lost = True
            time.sleep(_RETRY_SECONDS)


def _may_lack_names(sighting: Sighting) -> bool:
    """Whether another node's record may tell more: that of the client's node, or of the one dialled."""
    if sighting.is_remark:
        return False
    if sighting.is_ingress:
        return sighting.incoming == sighting.outgoing or "pod" in sighting.record["source"]
    return "node" in sighting.record["destination"]
