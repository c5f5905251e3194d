"""The maps, decoded for people. It needs no agent."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from dataplane.ebpf.layout import ENUMS, MAPS
from dataplane.ebpf.maps import Map
from dataplane.ebpf.services import runs_of


def entries(root: Path, name: str) -> Iterator[tuple[Any, Any]]:
    """The entries in use. An array holds others too."""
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
            slots = {reference["slot"] for _, reference in entries(root, "flow_index")}
            yield from ((slot, pinned.get(slot)) for slot in sorted(slots))
        elif name == "drops":
            yield from ((reason, pinned.get(index)) for index, reason in enumerate(ENUMS["drop_reason"]))
        else:
            yield from pinned.items()


def summary(root: Path, name: str) -> dict[str, Any]:
    with closing(Map(root, name)) as pinned:
        capacity = pinned.capacity
    count = sum(1 for _ in entries(root, name))
    return {"name": name, "type": MAPS[name].type, "entries": count, "capacity": capacity}
