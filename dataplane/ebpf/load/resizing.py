"""Replacing pinned maps whose limit has changed. The programs that run keep theirs until ours take over.

The flow table, which must lose no entry, is left to `migration`.
"""

from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path

from dataplane.ebpf import syscall
from dataplane.ebpf.map_sizes import FLAGS, PINS, RINGS
from dataplane.ebpf.maps import Map, MapFullError
from dataplane.layout import MAPS

# The maps of a group point into each other, so none is replaced alone.
_GROUPS = (
    {"frontends", "backends", "source_ranges"},
    {"settings", "policy_subjects", "policy_classes", "policy_tables", "policy_rulings"},
    {"edges", "edge_counts"},
)
_FLOW_SLOTS = ("flows", "flows_extra")
_WORTH_COPYING = {"affinities", "fragments", "learned", "name_servers"}


def unpin_resized(root: Path, constants: Mapping[str, int]) -> list[Map]:
    """Unpins the maps that are to be made anew, and returns those that `copy_entries` should copy."""
    sized_by = {name: spec.capacity for name, spec in MAPS.items() if name not in _FLOW_SLOTS} | RINGS
    found = {name: _capacity(root, name) for name in sized_by}
    replaced = {
        name
        for name, constant in sized_by.items()
        if found[name] is None or (constant in FLAGS and found[name] != constants[constant])
    }
    replaced = replaced.union(*(group for group in _GROUPS if group & replaced))
    former = [Map(root, name) for name in replaced & _WORTH_COPYING if found[name]]
    for name in replaced:
        (root / PINS[name]).unlink(missing_ok=True)
    return former


def copy_entries(former: Iterable[Map], current: Mapping[str, Map]) -> None:
    """Copies old maps into their replacements, and closes them.

    A smaller map evicts or leaves out what it has no room for.
    """
    for each in former:
        with closing(each), suppress(MapFullError):
            current[each.spec.name].write_all(dict(each.raw_items()))


def _capacity(root: Path, name: str) -> int | None:
    try:
        return syscall.pinned_map_info(root / PINS[name]).capacity
    except FileNotFoundError:
        return None
