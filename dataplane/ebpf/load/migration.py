"""Migrating flows into our table from one of another size or layout. bpf/migrate.c does the copying.

Each table is pinned beside a description of its fields, so any release can read any other's.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from dataplane.ebpf import syscall
from dataplane.ebpf.map_sizes import extra_slots_for
from dataplane.layout import FLOW_PIN_SUFFIX, TYPES, Layout

log = logging.getLogger(__name__)

MIGRATION_PROGRAMS = ("stage_migrate", "migrate_next")

_HOLDERS = {"previous_index": "previous_flow_index", "previous_extra_index": "previous_flow_index_extra"}
_INDEX_TYPES = ("struct tuple", "struct flow_reference")  # these are read as they are
_FIELDS_NOT_MIGRATED = ("lock", "serial", "state")
_ONLY_KEY = bytes(4)
_PASSES = 5  # each searches once for a slot, which in a nearly full table may miss

Fields = dict[str, list[int]]  # offset and size, by path


class PreviousTable(NamedTuple):
    """The table that flows are migrated from. `constants` are those that bpf/migrate.c needs."""

    slots: int
    constants: dict[str, int | str]


class _Pins(NamedTuple):
    """The pins of one flow table, by the names of its maps. The last two may be missing."""

    flows: Path
    flow_index: Path
    flow_layout: Path
    flows_extra: Path
    flow_index_extra: Path


def description() -> bytes:
    """Describes our own table's fields, for the map `flow_layout`."""
    fields = {name: fields_of(TYPES[name]) for name in ("struct flow", *_INDEX_TYPES)}
    return json.dumps(fields, separators=(",", ":")).encode()


def set_aside(root: Path, constants: Mapping[str, int]) -> PreviousTable | None:
    """Moves a table that does not fit out of the way, and returns it if there are flows to migrate.

    Of several such tables, the one in use is pinned as the previous one, and the others are unpinned.
    """
    others = [_pins(root, suffix=pin.name.removeprefix("flows")) for pin in root.glob("flows_v*")]
    ours, previous = _pins(root, suffix=FLOW_PIN_SUFFIX), _pins(root, "previous_")
    if _fits(ours, constants):
        others.remove(ours)
    elif ours not in others:
        others.append(ours)
    readable = [pins for pins in (previous, *others) if _is_readable(pins)]
    kept = max(readable, key=lambda pins: _count(pins.flow_index), default=None)
    for pins in (previous, *others):
        if pins != kept:
            _unlink(pins)
    if ours in others:
        _unlink(root / f"{name}{FLOW_PIN_SUFFIX}" for name in ("flow_cursor", "extra_usage", "flow_shares"))
    if kept is None:
        return None
    for pin, name in zip(kept, previous, strict=True):
        if pin.exists():
            pin.rename(name)
    return _describe(previous)


def migrate_all(root: Path, load: Path, table: PreviousTable) -> None:
    """Migrates every flow that no packet has migrated yet.

    Call it only once no program writes the previous table but those of `load`.
    """
    request = TYPES["struct sweep_request"]
    with syscall.opened(load / "migrate_next") as program:
        for _ in range(_PASSES):
            result = syscall.test_run(program, request.encode({}), repeat=table.slots)
            if not (lost := request.decode(result.packet)["live"]):
                break
    if lost:
        log.warning("%d flows of the previous table did not fit the new one, and have ended", lost)
    log.info("migrated the flows of the previous table")


def expose_previous_index(root: Path, load: Path) -> None:
    """Lets the programs of `load` look flows up in the previous table."""
    for holder, name in _HOLDERS.items():
        with (
            suppress(FileNotFoundError),
            syscall.opened(root / name) as index,
            syscall.opened(load / holder) as array,
        ):
            syscall.update(array, _ONLY_KEY, TYPES["u32"].encode(index))


def release(root: Path, load: Path, migrate_stage: int) -> None:
    """Drop all that holds the previous table's memory."""
    for pin, key in {**dict.fromkeys(_HOLDERS, 0), "stages": migrate_stage}.items():
        with syscall.opened(load / pin) as array:
            syscall.delete(array, TYPES["u32"].encode(key))
    _unlink([*(load / name for name in MIGRATION_PROGRAMS), *_pins(root, "previous_")])


def _pins(root: Path, prefix: str = "", suffix: str = "") -> _Pins:
    return _Pins(*(root / f"{prefix}{part}{suffix}" for part in _Pins._fields))


def _unlink(pins: Iterable[Path]) -> None:
    for pin in pins:
        pin.unlink(missing_ok=True)


def _capacity(pin: Path) -> int:
    return syscall.pinned_map_info(pin).capacity if pin.exists() else 0


def _is_whole(pins: _Pins) -> bool:
    return pins.flows.exists() and pins.flow_index.exists() and pins.flow_layout.exists()


def _fits(pins: _Pins, constants: Mapping[str, int]) -> bool:
    """Whether a table has the wanted size. One that has lost its extra slots fits, as they can be added."""
    return (
        _is_whole(pins)
        and _capacity(pins.flows) == constants["FLOW_ARRAY_SLOTS"]
        and _capacity(pins.flows_extra) in (0, constants["MAX_EXTRA_FLOWS"])
    )


def _is_readable(pins: _Pins) -> bool:
    with suppress(FileNotFoundError, ValueError):  # a table that was never used has no description yet
        found = _read_description(pins)
        return _is_whole(pins) and all(found[name] == fields_of(TYPES[name]) for name in _INDEX_TYPES)
    return False


def _read_description(pins: _Pins) -> dict[str, Fields]:
    with syscall.opened(pins.flow_layout) as descriptor:
        text = syscall.lookup(descriptor, _ONLY_KEY, syscall.map_info(descriptor).value_size) or b""
    return dict(json.loads(text.rstrip(b"\0")))


def _count(index: Path) -> int:
    with syscall.opened(index) as descriptor:
        info = syscall.map_info(descriptor)
        keys, _, _ = syscall.lookup_batch(descriptor, None, info.key_size, info.value_size, 4096)
    return len(keys)


def _describe(pins: _Pins) -> PreviousTable:
    """Works out how to copy a flow from this table.

    A field that is new, or has another size, starts from zero.
    """
    theirs = _read_description(pins)["struct flow"]
    statements = [
        f"COPY({offset},{theirs[path][0]},{size})"
        if path in theirs and theirs[path][1] == size
        else f"ZERO({offset},{size})"
        for path, (offset, size) in fields_of(TYPES["struct flow"]).items()
        if path not in _FIELDS_NOT_MIGRATED
    ]
    in_array, extra = _capacity(pins.flows), _capacity(pins.flows_extra)
    return PreviousTable(
        in_array + extra_slots_for(extra),
        {
            "PREVIOUS_FLOWS": in_array,
            "PREVIOUS_EXTRA_FLOWS": extra,
            "PREVIOUS_FLOW_SIZE": max(offset + size for offset, size in theirs.values()),
            "PREVIOUS_STATE_OFFSET": theirs["state"][0],
            "MIGRATED_FIELDS": "".join(statements),
        },
    )


def fields_of(layout: Layout) -> Fields:
    """Gives the offset and size of each innermost field, by its path."""
    return {path: [offset, size] for path, offset, size in _leaves(layout, "", 0)}


def _leaves(layout: Layout, path: str, offset: int) -> Iterator[tuple[str, int, int]]:
    if not layout.fields:
        yield path, offset, layout.size
    for name, field in layout.fields:
        yield from _leaves(field, f"{path}.{name}" if path else name, offset)
        offset += field.size
