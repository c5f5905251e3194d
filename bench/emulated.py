"""Running a suite in an emulated machine, for what only Debian's 6.12 kernel has.

The emulator is slow at some instructions and quick at others, so its time says little about a real CPU's. It
counts instructions instead. With one core, that count covers kernel threads too, and hardly varies.
"""

import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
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
from control.lab.host import LabError
from control.lab.node import Node
from tests.harness.vm.emulator import Guest

_GUEST = Guest("6.12", counts_instructions=True)
_ROUNDS = 5
_METHOD = Method(
    "instructions",
    "operations per billion instructions, emulated",
    lambda session: nullcontext(partial(rate_of, session, time.perf_counter, also_serve=True)),
)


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


def compare(
    title: str, plan: Selection, routes: Mapping[str, EndpointsByFamily], baseline: str
) -> Iterator[Result]:
    """Count each contender's instructions for every workload. Call it in the guest."""
    for workload, family in product(plan.workloads, plan.families):
        with ExitStack() as stack:
            sessions = {
                name: stack.enter_context(open_session(workload, by_family[family]))
                for name, by_family in routes.items()
            }
            scores = scores_of(measure(_METHOD, sessions, _ROUNDS), baseline)
        yield Result(title, _METHOD.name, _METHOD.unit, workload.name, family, scores)


@contextmanager
def paused(nodes: list[Node]) -> Iterator[None]:
    """Stop these nodes' agents for a while, or their background work would count for every contender."""
    agents = [node.agent for node in nodes if node.agent]
    for agent in agents:
        agent.send_signal(SIGSTOP)
    try:
        yield
    finally:
        for agent in agents:
            agent.send_signal(SIGCONT)
