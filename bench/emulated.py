"""Running a suite in an emulated machine, for what only Debian's 6.12 kernel has.

The emulator is slow at some instructions and quick at others, so its time says little about a real CPU's. It
counts instructions instead. With one core, that count covers kernel threads too, and hardly varies.
"""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import product
from pathlib import Path
from signal import SIGCONT, SIGSTOP

import msgspec

from bench.load import open_session
from bench.methods import Method, measure, rate_of
from bench.paths import EndpointsByFamily
from bench.report import Result, scores_of
from bench.suite import Selection
from control.lab import sandbox
from control.lab.host import LabError
from tests.harness.vm.emulator import Guest, is_guest

_GUEST = Guest("6.12", counts_instructions=True)
_ROUNDS = 5
_ALL_OTHERS = -1
_METHOD = Method(
    "instructions",
    "operations per billion instructions, emulated",
    lambda session: nullcontext(partial(rate_of, session, time.perf_counter, also_serve=True)),
)

Counts = dict[tuple[str, int], list[float]]
"""One contender's rate in each round, by workload and family."""


class _Report(msgspec.Struct):
    results: list[Result]


def run_in_guest(suite: str, plan: Selection) -> list[Result]:
    if not _GUEST.is_available():
        raise LabError(f"the suite `{suite}` needs {_GUEST.needs}")
    choices = [f"--workload={each.name}" for each in plan.workloads]
    choices += [f"--family={family}" for family in plan.families]
    print(f"Measuring {suite} in an emulator", file=sys.stderr)
    command = _GUEST.sandboxed("-m", "bench", f"--suite={suite}", "-ojson", *choices)
    with tempfile.TemporaryDirectory() as folder:
        outcome = _GUEST.run(command, Path(folder))
    if outcome.status != 0:
        raise LabError(f"the emulated benchmark failed:\n{outcome.console}")
    return msgspec.json.decode(outcome.output, type=_Report).results


def count(plan: Selection, routes: EndpointsByFamily) -> Counts:
    """Measure one contender with every workload. Call it in the guest."""
    counts = {}
    with _alone():
        for workload, family in product(plan.workloads, plan.families):
            with open_session(workload, routes[family]) as session:
                counts[workload.name, family] = measure(_METHOD, {"": session}, _ROUNDS)[""]
    return counts


def compare(title: str, contenders: Mapping[str, Counts], baseline: str) -> list[Result]:
    return [
        Result(
            title,
            _METHOD.name,
            _METHOD.unit,
            *row,
            scores_of({name: counts[row] for name, counts in contenders.items()}, baseline),
        )
        for row in contenders[baseline]
    ]


@contextmanager
def _alone() -> Iterator[None]:
    """Pause the other processes of the guest's lab, whose background work would be counted too."""
    if not (is_guest() and sandbox.is_inside()):
        raise LabError("instructions are counted only in a guest's sandbox")
    _signal_others(SIGSTOP)
    try:
        yield
    finally:
        _signal_others(SIGCONT)


def _signal_others(signal: int) -> None:
    with suppress(ProcessLookupError):  # bare nodes have none
        os.kill(_ALL_OTHERS, signal)
