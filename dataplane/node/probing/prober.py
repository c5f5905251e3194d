"""The thread that checks peers, and answers their agents."""

import itertools
import math
import os
import select
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cachetools import LRUCache

from dataplane.addresses import Address, Network, gateway_of
from dataplane.node.paths import ProbeConfig, ProbeTarget, spare_address_of
from dataplane.node.probing.check import PROBE_BITS, PeerCheck, message_to, send_direct_probes
from dataplane.node.probing.packets import AgentMessage, MessageKind, node_id, token_in
from dataplane.node.probing.results import PathStatus, ProbeResults
from dataplane.node.probing.schedule import PeerQueue, Schedule
from dataplane.node.probing.sockets import ProbeSockets
from dataplane.problems import Problems

ATTEMPT_SECONDS = 0.2

_IDLE_SECONDS = 1.0  # checks that fall due meanwhile share one waking
_REOPEN_SECONDS = 2.0
_SECONDS_BETWEEN_RECHECKS = 60.0
_SERIALS = 1 << 16 - PROBE_BITS
_REMEMBERED_PROBES = 4096
_PROBE = "probe other nodes"


class _Running(NamedTuple):
    check: PeerCheck
    serial: int
    queue: PeerQueue


class Prober:
    """Runs the checks of all peers on a thread of its own. It changes nothing in the kernel itself.

    From that thread it calls `on_switch` with a peer and whether to tunnel some of its pod CIDRs. It calls
    `on_settled` once, when the path to each of the first peers has been chosen.
    """

    def __init__(
        self,
        results: ProbeResults,
        problems: Problems,
        on_switch: Callable[[str, Mapping[Network, bool]], None],
        on_settled: Callable[[], None],
    ) -> None:
        self._results = results
        self._problems, self._on_switch, self._on_settled = problems, on_switch, on_settled
        self._lock, self._wake = threading.Lock(), os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._config: ProbeConfig | None = None
        self._changes: dict[str, ProbeTarget | None] = {}
        self._thread = threading.Thread(target=self._run, name="prober", daemon=True)
        # Only the prober's thread uses the rest, so it needs no lock.
        self._sockets: ProbeSockets | None = None
        self._schedule = Schedule()
        self._targets: dict[str, ProbeTarget] = {}
        self._names: dict[bytes, str] = {}
        self._running: dict[str, _Running] = {}
        self._by_serial: dict[int, PeerCheck] = {}
        self._serials = itertools.cycle(range(_SERIALS))
        self._heard: LRUCache[tuple[bytes, Address], None] = LRUCache(_REMEMBERED_PROBES)  # token, source
        self._in_foreign_tunnel: set[Network] = set()
        self._ungreeted: set[str] = set()
        self._unsettled: set[str] | None = None
        self._has_settled = False
        self._last_attempt = self._last_recheck = -math.inf

    def update(self, config: ProbeConfig, changes: Mapping[str, ProbeTarget | None]) -> None:
        """Hand the thread this node's settings and the changed peers. It starts once there is a pod CIDR."""
        with self._lock:
            before, self._config = self._config, config
            self._changes.update(changes)
        if changes or config != before:
            os.eventfd_write(self._wake, 1)
        if config.pod_cidrs and self._thread.ident is None:
            self._thread.start()

    def _run(self) -> None:
        while True:
            now = time.monotonic()
            if sockets := self._take_changes(now):
                self._take_messages(sockets, now)
                if now >= self._next_attempt():
                    self._make_attempts(sockets, now)
                self._results.report()
            if not self._has_settled and not (sockets and self._unsettled):
                self._has_settled = True
                self._on_settled()
            self._wait(self._next_attempt() - time.monotonic() if sockets else _REOPEN_SECONDS)

    def _next_attempt(self) -> float:
        if self._running:
            return self._last_attempt + ATTEMPT_SECONDS
        urgent = max(self._schedule.undecided.next_time(), self._last_attempt + ATTEMPT_SECONDS)
        return min(urgent, max(self._schedule.next_time(), self._last_attempt + _IDLE_SECONDS))

    def _wait(self, seconds: float) -> None:
        """Sleep until the time is up, `update` is called or an agent's message comes.

        Packets that anyone can send do not wake the thread. They wait in their socket until they are needed.
        """
        waiting = select.poll()
        waiting.register(self._wake, select.POLLIN)
        if self._sockets and self._sockets.messages:
            waiting.register(self._sockets.messages, select.POLLIN)
        if self._wake in dict(waiting.poll(None if seconds == math.inf else max(seconds, 0) * 1000)):
            os.eventfd_read(self._wake)

    def _take_changes(self, now: float) -> ProbeSockets | None:
        with self._lock:
            config, changes, self._changes = self._config, self._changes, {}
        for name, target in changes.items():
            self._set_target(name, target, now)
        if self._unsettled is None:
            self._unsettled = {name for name, target in self._targets.items() if _may_switch(target)}
        if config and not (self._sockets and self._sockets.config == config):
            self._reopen(config, now)
        return self._sockets

    def _reopen(self, config: ProbeConfig, now: float) -> None:
        if self._sockets:
            self._sockets.close()
        try:
            self._sockets = ProbeSockets(config)
        except OSError as error:
            self._sockets = None
            self._problems.set(_PROBE, f"cannot {_PROBE}: {error.strerror}")
            return
        self._problems.clear(_PROBE)
        for name in self._targets:
            self._start_over(name, now)

    def _set_target(self, name: str, target: ProbeTarget | None, now: float) -> None:
        before = self._targets.get(name)
        if before and (target is None or target.peer != before.peer):
            self._cancel(name)
            self._results.forget(name)
            self._in_foreign_tunnel.difference_update(before.peer.pod_cidrs)
            del self._targets[name]
            if self._names.get(node_id(before.peer.pod_cidrs)) == name:
                del self._names[node_id(before.peer.pod_cidrs)]
        if target is None:
            self._ungreeted.discard(name)
            self._settle(name)
            return
        self._targets[name], self._names[node_id(target.peer.pod_cidrs)] = target, name
        if before is None or _without_decisions(before) != _without_decisions(target):
            self._ungreeted.add(name)
            self._start_over(name, now)

    def _start_over(self, name: str, now: float) -> None:
        self._cancel(name)
        may_switch = _may_switch(self._targets[name])
        self._schedule.put(name, self._schedule.undecided if may_switch else self._schedule.new, now)
        if not may_switch:
            self._settle(name)

    def _cancel(self, name: str) -> None:
        self._schedule.discard(name)
        if running := self._running.pop(name, None):
            running.check.close()
            self._by_serial.pop(running.serial, None)

    def _settle(self, name: str) -> None:
        if self._unsettled:
            self._unsettled.discard(name)

    def _make_attempts(self, sockets: ProbeSockets, now: float) -> None:
        self._last_attempt = now
        self._take_probes(sockets)
        for name, (check, _, queue) in list(self._running.items()):
            check.record_connections()
            if check.is_complete() or check.is_exhausted():
                self._finish(name, now)
            else:
                self._attempt(sockets, name, queue, now)
        for queue in self._schedule.queues:
            for name in queue.take_due(now):
                serial = next(self._serials)
                check = PeerCheck(sockets, self._targets[name], serial, self._results.proven(name))
                self._running[name], self._by_serial[serial] = _Running(check, serial, queue), check
                self._attempt(sockets, name, queue, now)
        self._take_probes(sockets)  # on a quick network, that spares a waking
        for name in [name for name, running in self._running.items() if running.check.is_complete()]:
            self._finish(name, now)

    def _attempt(self, sockets: ProbeSockets, name: str, queue: PeerQueue, now: float) -> None:
        before, target = sockets.sent, self._targets[name]
        self._running[name].check.attempt()
        if name in self._ungreeted and target.remote and sockets.gateways:
            sockets.send_message(target.remote, message_to(sockets, target, MessageKind.GREETING))
        self._ungreeted.discard(name)
        queue.charge(sockets.sent - before, now)

    def _finish(self, name: str, now: float) -> None:
        check = self._running[name].check
        statuses = dict(check.statuses())
        self._request_switch(name, check.one_sided_decisions())
        self._in_foreign_tunnel -= statuses.keys()
        self._in_foreign_tunnel |= check.in_foreign_tunnel()
        self._results.record(name, statuses.items(), now)
        self._cancel(name)
        self._settle(name)
        is_healthy = all(status is PathStatus.OK for status in statuses.values())
        self._schedule.put(name, self._schedule.healthy if is_healthy else self._schedule.failing, now)

    def _take_probes(self, sockets: ProbeSockets) -> None:
        for arrival in sockets.read_responses():
            identifier, sequence, _, payload = arrival.response
            serial, probe = divmod(sequence, 1 << PROBE_BITS)
            if identifier != sockets.identifier:
                self._record_direct_probe(payload, arrival.source)
            elif check := self._by_serial.get(serial):
                check.record_response(probe, arrival)
        for payload, source in sockets.read_datagrams():
            self._record_direct_probe(payload, source)

    def _record_direct_probe(self, payload: bytes, source: Address) -> None:
        if token := token_in(payload):
            self._heard[token, source] = None

    def _families_heard(self, token: bytes, target: ProbeTarget) -> frozenset[int]:
        """The IP versions in which the peer's direct probes with this token arrived.

        A probe that someone's rule has masqueraded does not count, nor does a path in another CNI's tunnel.
        """
        return frozenset(
            cidr.version
            for cidr in {path.cidr for path in target.paths} - self._in_foreign_tunnel
            if (token, gateway_of(cidr)) in self._heard or (token, spare_address_of(cidr)) in self._heard
        )

    def _take_messages(self, sockets: ProbeSockets, now: float) -> None:
        if not (messages := sockets.read_messages()) or not sockets.gateways:
            return
        self._take_probes(sockets)  # those that were sent ahead of these messages
        for message in messages:
            name = self._names.get(message.sender)
            if name is None or message.receiver != node_id(sockets.config.pod_cidrs):
                continue
            if message.kind is MessageKind.QUESTION:
                self._answer(sockets, name, message)
            elif message.kind is MessageKind.ANSWER:
                self._take_answer(name, message, now)
            elif any(self._results.latest(name, path.cidr).is_fault for path in self._targets[name].paths):
                self._cancel(name)
                self._schedule.put(name, self._schedule.undecided, now)

    def _answer(self, sockets: ProbeSockets, name: str, question: AgentMessage) -> None:
        target = self._targets[name]
        if target.remote is None:
            return
        asked = dict.fromkeys(question.tunnelled, True) | dict.fromkeys(question.direct, False)
        self._request_switch(
            name, {p.cidr: asked[p.cidr.version] for p in target.paths if p.cidr.version in asked}
        )
        send_direct_probes(sockets, target, question.ports, question.token)
        answer = message_to(sockets, target, MessageKind.ANSWER, question.token, question.attempt)._replace(
            heard=self._families_heard(question.token, target),
            tunnelled=frozenset(path.cidr.version for path in target.paths if path.tunnelled),
        )
        sockets.send_message(target.remote, answer)

    def _take_answer(self, name: str, answer: AgentMessage, now: float) -> None:
        if name not in self._running or (check := self._running[name].check).token != answer.token:
            return
        decisions = check.record_answer(answer, self._families_heard(check.token, check.target))
        if self._request_switch(name, decisions):
            check.ask_agent()  # so that both ends switch at nearly the same moment
            if not set(self._results.proven(name)).isdisjoint(decisions):
                self._recheck_all(now)

    def _request_switch(self, name: str, decisions: Mapping[Network, bool]) -> bool:
        """Ask for the decisions that differ from the present paths. True if there were any."""
        differing = {
            path.cidr: not path.tunnelled
            for path in self._targets[name].paths
            if path.switchable and decisions.get(path.cidr) == (not path.tunnelled)
        }
        if differing:
            self._on_switch(name, differing)
        return bool(differing)

    def _recheck_all(self, now: float) -> None:
        """Check every switchable peer soon, since the network has changed for one.

        In a large cluster, the others' turns would be far off.
        """
        if now - self._last_recheck >= _SECONDS_BETWEEN_RECHECKS:
            self._last_recheck = now
            for name, target in self._targets.items():
                if name not in self._running and _may_switch(target):
                    self._schedule.put(name, self._schedule.undecided, now)


def _may_switch(target: ProbeTarget) -> bool:
    return any(path.switchable for path in target.paths)


def _without_decisions(target: ProbeTarget) -> ProbeTarget:
    return target._replace(
        paths=tuple(p._replace(tunnelled=False) if p.switchable else p for p in target.paths)
    )
