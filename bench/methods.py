"""The two ways to time a workload, and the interleaving that makes contenders comparable."""

import gzip
import os
import platform
import random
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from bench.load import Session
from control.lab.host import LabError

SLICE_SECONDS = 0.04
WALL_SLICE_SECONDS = 0.1

_PAUSE_SECONDS = 0.005  # in which a server empties its queue and stops polling
_IRQ_TIME_ACCOUNTING = b"\nCONFIG_IRQ_TIME_ACCOUNTING=y"

Sampler = Callable[[], float]
"""Runs one slice, and returns its operations per second."""


class Method(NamedTuple):
    """A way to time a workload: by one thread's CPU time, or by the wall clock on two cores."""

    name: str
    unit: str
    sampler: Callable[[Session], AbstractContextManager[Sampler]]


@contextmanager
def _one_thread(session: Session) -> Iterator[Sampler]:
    """Sample by CPU time, with client and server on this thread.

    The kernel delivers each packet inside the call that sends it, so this thread pays for everything.
    """
    if _softirqs_are_billed_apart():
        raise LabError(
            "this kernel (CONFIG_IRQ_TIME_ACCOUNTING) leaves packet processing out of a thread's CPU time:"
            " choose --method wall"
        )
    yield lambda: rate_of(session, time.thread_time, also_serve=True)


def _softirqs_are_billed_apart() -> bool:
    """Whether the kernel's configuration, if it can be found, keeps softirqs out of a thread's CPU time."""
    packed, plain = Path("/proc/config.gz"), Path(f"/boot/config-{platform.release()}")
    if packed.exists():
        return _IRQ_TIME_ACCOUNTING in gzip.decompress(packed.read_bytes())
    return plain.exists() and _IRQ_TIME_ACCOUNTING in plain.read_bytes()


@contextmanager
def _two_cores(session: Session) -> Iterator[Sampler]:
    """Sample by the wall clock. Both ends poll, since the time to wake a virtual core varies widely."""
    cores = os.sched_getaffinity(0)
    if len(cores) < 2:
        raise LabError("the wall-clock method needs two cores: choose --method cpu")

    def serve() -> None:
        os.sched_setaffinity(0, {min(cores)})
        session.serve()

    def sample() -> float:
        rate = rate_of(session, time.perf_counter, also_serve=False, seconds=WALL_SLICE_SECONDS)
        time.sleep(_PAUSE_SECONDS)
        return rate

    server = threading.Thread(target=serve, daemon=True)
    server.start()
    try:
        yield sample
    finally:
        session.stop_serving()
        server.join()


METHODS = (
    Method("cpu", "operations per CPU-second, one thread", _one_thread),
    Method("wall", "operations per second by the wall clock, two cores", _two_cores),
)


def measure(method: Method, sessions: Mapping[str, Session], rounds: int) -> dict[str, list[float]]:
    with ExitStack() as stack:
        return interleave(
            {name: stack.enter_context(method.sampler(s)) for name, s in sessions.items()}, rounds
        )


def interleave(samplers: Mapping[str, Sampler], rounds: int) -> dict[str, list[float]]:
    """Each contender's rate in each round. A round gives each one slice, in a new order."""
    with pinned_to(max(os.sched_getaffinity(0))):
        for warm_up in samplers.values():
            warm_up()
        rates: dict[str, list[float]] = {name: [] for name in samplers}
        for _ in range(rounds):
            for name in random.sample(list(samplers), len(samplers)):
                rates[name].append(samplers[name]())
        return rates


def rate_of(
    session: Session, clock: Callable[[], float], also_serve: bool, seconds: float = SLICE_SECONDS
) -> float:
    with session.route.client.entered():
        served, started = session.served(), clock()
        session.drive(seconds, also_serve)
        return (session.served() - served) / (clock() - started)


@contextmanager
def pinned_to(core: int) -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
