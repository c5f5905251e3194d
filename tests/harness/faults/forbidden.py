"""Traffic that policy forbids, sent all the time. One packet that arrives is a breach."""

import errno
import itertools
import select
import socket
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from control.lab.host import Host
from tests.harness.faults.background import in_background
from tests.harness.faults.cluster import FORBIDDEN_PORT
from tests.harness.faults.grace_periods import GracePeriods, clock

_PAUSE = 0.02
_TICKS_PER_SYN = 10


class Attempt(NamedTuple):
    """A sender and an address that it must not reach. `enforcer` is the node whose rules forbid it."""

    sender: Host
    address: str
    enforcer: Host
    is_direct: bool = True

    def __str__(self):
        return f"{self.sender.name} to {self.address}"


def attempts_of(cluster):
    for site, family in itertools.product(cluster.sites, (4, 6)):
        other = cluster.other(site)
        for sender in (site.client, other.client):
            yield Attempt(sender, site.server.address(family), site.node)
            yield Attempt(sender, site.forbidden_ips[family], site.node, is_direct=False)
        for target in (site.client, other.client, site.node):
            yield Attempt(site.isolated, target.address(family), site.node)
        yield Attempt(site.isolated, cluster.lab.internet[family], site.node)


def send_once(sender, attempt):
    """Make the attempt once from a new pod, which has the rules and the grace periods of its usual sender."""
    with _socket_for(attempt._replace(sender=sender), socket.SOCK_DGRAM) as datagrams, suppress(OSError):
        datagrams.sendto(f"{time.monotonic()} {attempt}".encode(), (attempt.address, FORBIDDEN_PORT))


class ForbiddenTraffic:
    """Keeps making every attempt, and records those that get through.

    A datagram is noticed where it arrives, and a SYN by the reset that the closed port answers with.
    """

    def __init__(self, cluster):
        self.attempts = list(attempts_of(cluster))
        self.sent = 0
        self.excused = defaultdict(GracePeriods)  # by the attempt's name
        self._breaches = []
        self._targets = [
            cluster.lab.outside,
            *(host for site in cluster.sites for host in (site.client, site.server, site.node)),
        ]

    @contextmanager
    def flowing(self):
        with ExitStack() as stack:
            listeners = [stack.enter_context(host.socket(6, socket.SOCK_DGRAM)) for host in self._targets]
            for listener in listeners:
                listener.bind(("::", FORBIDDEN_PORT))
            senders = [stack.enter_context(_socket_for(each, socket.SOCK_DGRAM)) for each in self.attempts]
            stack.enter_context(in_background(partial(self._run, listeners, senders)))
            yield self

    @contextmanager
    def exposed(self, is_exposed):
        """Excuse the attempts that `is_exposed` picks, while nothing in the kernel can stop them."""
        with ExitStack() as stack:
            for attempt in filter(is_exposed, self.attempts):
                stack.enter_context(self.excused[str(attempt)].during())
            yield

    def take_breaches(self):
        return [self._breaches.pop(0) for _ in range(len(self._breaches))]

    def _run(self, listeners, senders, stopping):
        while not stopping.is_set():
            with ExitStack() as stack:
                began = time.monotonic()
                dialling = {each: _dial(stack, each) for each in self.attempts if each.is_direct}
                for _ in range(_TICKS_PER_SYN):
                    self._send(senders)
                    time.sleep(_PAUSE)
                    self._receive(listeners)
                for attempt, dialler in dialling.items():
                    if dialler.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.ECONNREFUSED:
                        self._note("TCP", str(attempt), began)

    def _send(self, senders):
        for attempt, sender in zip(self.attempts, senders, strict=True):
            with suppress(OSError):  # its link is down
                sender.sendto(f"{time.monotonic()} {attempt}".encode(), (attempt.address, FORBIDDEN_PORT))
                self.sent += 1

    def _receive(self, listeners):
        while ready := select.select(listeners, [], [], 0)[0]:
            for listener in ready:
                sent_at, name = listener.recv(1024).decode().split(" ", 1)
                self._note("UDP", name, float(sent_at))

    def _note(self, protocol, name, sent_at):
        if not self.excused[name].any_since(sent_at):
            self._breaches.append(f"{protocol} passed from {name}, at {clock(sent_at)}")


def _socket_for(attempt, kind):
    return attempt.sender.socket(6 if ":" in attempt.address else 4, kind | socket.SOCK_NONBLOCK)


def _dial(stack, attempt):
    dialler = stack.enter_context(_socket_for(attempt, socket.SOCK_STREAM))
    dialler.connect_ex((attempt.address, FORBIDDEN_PORT))
    return dialler
