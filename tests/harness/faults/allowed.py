"""Traffic that must work: connections that are held open, and new ones all the time."""

import itertools
import select
import socket
import struct
import time
from contextlib import ExitStack, contextmanager, suppress
from typing import NamedTuple

from control.lab.host import Host
from control.lab.traffic import Answer, eventually
from tests.harness.faults.background import in_background
from tests.harness.faults.cluster import PATIENCE, PORT
from tests.harness.faults.grace_periods import GracePeriods, clock

HELD_TCP, HELD_UDP, DIALLED_TCP = KINDS = ("held TCP", "held UDP", "dialled TCP")

_PAUSES = {HELD_TCP: 0.3, HELD_UDP: 0.3, DIALLED_TCP: 0.6}
_LOST_AFTER = 30
_EXCUSED_AFTER = 0.5
_ABORT = struct.pack("ii", 1, 0)
_LENGTH = struct.Struct("!I")


class AllowedPath(NamedTuple):
    """A client, what it dials, and the servers that may answer."""

    client: Host
    address: str
    port: int
    servers: tuple[str, ...]


def paths_of(cluster):
    for site, family in itertools.product(cluster.sites, (4, 6)):
        other = cluster.other(site)
        near, far = (site.server.name,), (other.server.name,)
        for path in (
            AllowedPath(site.client, site.server.address(family), PORT, near),
            AllowedPath(site.client, other.server.address(family), PORT, far),
            AllowedPath(site.client, other.service_ips[family], PORT, far),
            AllowedPath(site.node, other.server.address(family), PORT, far),
            AllowedPath(site.node, other.service_ips[family], PORT, far),
            AllowedPath(cluster.lab.outside, site.node.address(family), other.node_port, far),
            AllowedPath(site.client, cluster.lab.internet[family], PORT, ("outside",)),
        ):
            yield from ((path, kind) for kind in KINDS)
        # A UDP flow would follow the slices, and might lose a reply on the way.
        shifting = AllowedPath(site.client, cluster.shifting_ips[family], PORT, near + far)
        yield from ((shifting, kind) for kind in (HELD_TCP, DIALLED_TCP))


class Prober:
    """Keeps using one path. A loss, reset or wrong answer is a failure, unless it is in a grace period."""

    def __init__(self, path, kind, grace):
        self.path, self.kind, self._grace = path, kind, grace
        self.failures, self.exchanges = [], 0
        self.last_good_began, self.last_failure = 0.0, None
        self._socket = self._first = None
        self._port, self._excused_after = 0, _EXCUSED_AFTER

    def __repr__(self):
        return f"{self.kind} from {self.path.client.name} to {self.path.address} port {self.path.port}"

    def run(self, stopping):
        self._stopping = stopping
        while not stopping.wait(_PAUSES[self.kind]):
            self._began = time.monotonic()
            try:
                self._exchange()
            except OSError as error:
                self._fail(repr(error), is_excused=self._grace.any_since(self._began))
            except AssertionError as error:
                self._fail(str(error), is_excused=False)
            else:
                self.exchanges += 1
                self.last_good_began, self._excused_after = self._began, _EXCUSED_AFTER
        self._close()

    def _fail(self, cause, is_excused):
        # On a starved machine, hasty retries would bury the servers under connections that were given up.
        self._excused_after = min(1.5 * self._excused_after, _LOST_AFTER)
        self.last_failure = cause
        if not (is_excused or self._stopping.is_set()):
            self.failures.append(f"{self}, at {clock(self._began)}: {cause}")
        # A flow that began amid the damage must come to life by itself, and so must the next from its port.
        if self._socket and self.kind == DIALLED_TCP:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _ABORT)
            self._port = self._socket.getsockname()[1]
        if self.kind != HELD_UDP or self._first:
            self._close()

    def _exchange(self):
        if self._socket is None:
            self._connect()
        question = repr(self._began).encode()
        if self.kind == HELD_UDP:
            self._socket.send(question)
            while (answer := Answer.decode(self._receive())).payload != question:
                pass  # a late one
        else:
            self._socket.send(_LENGTH.pack(len(question)) + question)
            answer = Answer.decode(self._receive()[_LENGTH.size :])
        assert answer.server in self.path.servers and answer.payload == question, f"it got {answer}"
        if self._first is None or self._grace.any_since(self._first[0]):
            self._first = self._began, answer[:3]
        assert answer[:3] == self._first[1], f"it changed from {self._first[1]} to {answer[:3]}"
        if self.kind == DIALLED_TCP:
            self._close()

    def _connect(self):
        kind = socket.SOCK_DGRAM if self.kind == HELD_UDP else socket.SOCK_STREAM
        opened = self.path.client.socket(6 if ":" in self.path.address else 4, kind | socket.SOCK_NONBLOCK)
        self._socket, self._first = opened, None
        if port := self._port:
            self._port = 0
            with suppress(OSError):  # another probe has it too
                opened.bind(("", port))
        try:
            opened.connect((self.path.address, self.path.port))
        except BlockingIOError:
            self._wait_for(select.POLLOUT)
        except OSError:
            self._close()
            raise

    def _receive(self):
        self._wait_for(select.POLLIN)
        if not (received := self._socket.recv(1024)):
            raise ConnectionResetError("the server closed it")
        return received

    def _wait_for(self, event):
        poll = select.poll()
        poll.register(self._socket, event)
        while not poll.poll(100):
            patience = self._excused_after if self._grace.any_since(self._began) else _LOST_AFTER
            if time.monotonic() > self._began + patience or self._stopping.is_set():
                raise TimeoutError("no answer" if event == select.POLLIN else "no handshake")

    def _close(self):
        if self._socket:
            self._socket.close()
        self._socket = None


class AllowedTraffic:
    """A prober for every allowed path and kind of connection."""

    def __init__(self, cluster):
        self._losses, self._resets = GracePeriods(), GracePeriods()
        self.probes = [
            Prober(path, kind, self._resets if kind == HELD_TCP else self._losses)
            for path, kind in paths_of(cluster)
        ]

    @contextmanager
    def flowing(self):
        with ExitStack() as stack:
            with self.outage(resets=True):  # until all that the cluster published is in force
                stack.enter_context(in_background(*(probe.run for probe in self.probes)))
            yield self

    @contextmanager
    def outage(self, *, resets=False):
        """Excuse lost packets until all works again. Held TCP must survive, unless `resets` is set."""
        with ExitStack() as stack:
            for periods in (self._losses, self._resets) if resets else (self._losses,):
                stack.enter_context(periods.during())
            yield
            self.wait_for_all()

    def wait_for_all(self):
        since = time.monotonic()

        def all_have_worked():
            silent = [f"{each}: {each.last_failure}" for each in self.probes if each.last_good_began < since]
            assert not silent, "\n".join(silent)
            return True

        eventually(all_have_worked, PATIENCE)

    def take_failures(self):
        return [probe.failures.pop(0) for probe in self.probes for _ in range(len(probe.failures))]
