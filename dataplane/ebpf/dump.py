"""The maps, decoded for people. It needs no agent."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from dataplane.ebpf import flow_table
from dataplane.ebpf.maps import Map
from dataplane.ebpf.services import runs_of
from dataplane.layout import ENUMS, MAPS


def entries(root: Path, name: str) -> Iterator[tuple[Any, Any]]:
    """Yields a map's entries, without the unused ones of an array."""
    with closing(Map(root, name)) as pinned:
        if name == "backends":
            used = {
                index
                for _, frontend in entries(root, "frontends")
                for run in runs_of(frontend)
                for index in run
            }
            yield from ((index, pinned.get(index)) for index in sorted(used))
        elif name == "flows":
            with opened_maps(root) as maps:
                yield from flow_table.entries(maps)
        elif name == "flow_shares":
            yield from ((share, held) for share, held in pinned.items() if held)
        elif name == "drops":
            yield from ((reason, pinned.get(index)) for index, reason in enumerate(ENUMS["drop_reason"]))
        else:
            yield from pinned.items()


def count(pinned: Mapping[str, Map], name: str) -> int:
    """How many entries are in use."""
    if name == "backends":
        values = {value for _, value in pinned["frontends"].raw_items()}  # a Service's frontends are alike
        return sum(
            map(len, {run for value in values for run in runs_of(MAPS["frontends"].value.decode(value))})
        )
    if name == "flows":
        return flow_table.count(pinned)
    return len(ENUMS["drop_reason"]) if name == "drops" else sum(1 for _ in pinned[name].raw_items())


def limit(pinned: Mapping[str, Map], name: str) -> int:
    return flow_table.capacity(pinned) if name == "flows" else pinned[name].limit


@contextmanager
def opened_maps(root: Path) -> Iterator[dict[str, Map]]:
    with ExitStack() as stack:
        yield {name: stack.enter_context(closing(Map(root, name))) for name in MAPS}


def summaries(root: Path) -> list[dict[str, Any]]:
    """Gives each map's type, entries in use and capacity."""
    with opened_maps(root) as pinned:
        return [
            {
                "name": name,
                "type": found.spec.type,
                "entries": count(pinned, name),
                "capacity": limit(pinned, name),
            }
            for name, found in pinned.items()
        ]
