"""Joins the legs that agents trace into the paths of a connection: one for each backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec
from msgspec.structs import replace

from control.dpctl.client import Agent
from control.dpctl.output import Record
from control.trace_legs import Backend, Leg, LegResult, TraceStart
from dataplane.addresses import with_port

_LEGS_AT_ONCE = 40  # which fit into a request to an agent

AskLegs = Callable[[list[Leg]], list[LegResult]]


@dataclass(eq=False)
class _Path:
    """The way to one backend, as far as it is known. It is complete once it has a verdict."""

    leg: Leg
    backend: Backend | None = None
    steps: list[Record] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    verdict: str | None = None
    reason: str | None = None


def ask_legs(agent: Agent, legs: Sequence[Leg]) -> list[LegResult]:
    batches = (legs[start : start + _LEGS_AT_ONCE] for start in range(0, len(legs), _LEGS_AT_ONCE))
    return [result for batch in batches for result in agent.ask("trace-legs", list[LegResult], legs=batch)]


def trace_on(agent: Agent, **request: Any) -> Record:
    """Trace a connection with one agent, which computes the legs on other nodes."""
    return follow_paths(agent.ask("trace", TraceStart, **request), lambda legs: ask_legs(agent, legs))


def follow_paths(start: TraceStart, ask: AskLegs) -> Record:
    """Follow every path to its end, and give what `trace -o json` prints."""
    backends: Sequence[Backend | None] = start.backends or [None]
    paths = _completed([_Path(leg, backend) for leg, backend in zip(start.legs, backends, strict=True)], ask)
    warnings = [warning for path in paths for warning in path.warnings]
    if start.to_dns:
        warnings += _dns_warnings(start.to_dns, _completed([_Path(start.to_dns)], ask))
    failing = [path for path in paths if path.verdict != "forwarded"]
    first = start.legs[0]
    return {
        "source": with_port(*first.source),
        "destination": with_port(*first.destination),
        "protocol": first.protocol,
        "verdict": "partial" if 0 < len(failing) < len(paths) else paths[0].verdict,
        "reason": failing[0].reason if failing else None,
        "steps": paths[0].steps,
        "backends": [
            {
                **msgspec.to_builtins(path.backend),
                "verdict": path.verdict,
                "reason": path.reason,
                "steps": path.steps,
            }
            for path in paths
            if path.backend
        ],
        "warnings": list(dict.fromkeys(warnings)),
    }


def cause_of(steps: list[Record]) -> str:
    """Why a path ends short of its server, in the words of the step that tells most."""
    denials = (step for step in steps if step["step"] == "policy" and step["action"] == "deny")
    return str(next(denials, steps[-1])["text"])


def _completed(paths: list[_Path], ask: AskLegs) -> list[_Path]:
    """Advance all paths a leg at a time. At the first Service, a path forks for each other backend."""
    while unfinished := [path for path in paths if path.verdict is None]:
        for path, result in zip(unfinished, ask([path.leg for path in unfinished]), strict=True):
            if result.backends and path.backend is None:
                path.backend, *others = result.backends
                for other in others:
                    leg = replace(path.leg, backend=(other.address, other.port))
                    paths.append(_Path(leg, other, list(path.steps), list(path.warnings)))
            path.steps += result.steps
            path.warnings += result.warnings
            path.leg, path.verdict, path.reason = result.next or path.leg, result.verdict, result.reason
    return paths


def _dns_warnings(query: Leg, paths: list[_Path]) -> list[str]:
    if not (failing := [path for path in paths if path.verdict != "forwarded"]):
        return []
    server = with_port(*query.destination)
    which = "its" if len(failing) == len(paths) else "some of its"
    return [
        f"the client may not reach DNS at {server}, so {which} lookups fail: {cause_of(failing[0].steps)}"
    ]
