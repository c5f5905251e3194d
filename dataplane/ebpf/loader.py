"""Gets the programs and maps into the kernel, or finds them there."""

import hashlib
import json
import logging
import os
import re
import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from dataplane.ebpf import bpffs, syscall
from dataplane.ebpf.compilation import compile_and_pin
from dataplane.ebpf.layout import MAPS, PIN_SUFFIX, TYPES
from dataplane.ebpf.limits import Limits
from dataplane.ebpf.maps import Map
from dataplane.ebpf.ring import Ring
from dataplane.ebpf.source import joined_source, program_types
from dataplane.errors import DataplaneError

log = logging.getLogger(__name__)

OLDEST_KERNEL = (5, 15)


@dataclass(frozen=True)
class Program:
    name: str
    descriptor: int
    id: int
    verified_instructions: int


class Datapath:
    """Maps that are pinned under `root` are adopted. So are programs, if their source is the same."""

    def __init__(self, root: Path, constants: dict[str, int]) -> None:
        self._root, self._constants = root, constants
        self._folders: set[Path] = set()
        self._pins: dict[Path, int] = {}
        self.programs: dict[str, Program] = {}
        self.load_unit("datapath.c")
        self.maps = {name: Map(root, name) for name in MAPS}

    def open_ring(self, name: str, stride: int) -> Ring:
        return Ring(self._root / f"{name}{PIN_SUFFIX}", stride)

    def load_unit(self, unit: str) -> None:
        source = joined_source(unit)
        folder = self._root / "programs" / _load_name(self._root, source, self._constants)
        if not folder.exists():
            folder = _compile(self._root, source, self._constants)
        self._folders.add(folder)
        pins = [*folder.iterdir(), *self._root.glob(f"*{PIN_SUFFIX}")]
        self._pins |= {pin: syscall.open_pin(pin) for pin in pins if pin not in self._pins}
        self.programs = self.programs | {name: open_program(folder, name) for name in program_types(source)}

    def restore_pins(self) -> None:
        """Our descriptors keep all alive for now, but only the pins outlast the agent."""
        if lost := [pin for pin in self._pins if not pin.exists()]:
            bpffs.prepare(self._root)
            for pin in lost:
                pin.parent.mkdir(parents=True, exist_ok=True)
                syscall.pin(self._pins[pin], pin)
            log.warning("pinned %d maps and programs in %s again", len(lost), self._root)

    def drop_other_loads(self) -> None:
        """Only once every hook has moved: a hook whose load is unpinned loses its tail calls."""
        for other in set((self._root / "programs").iterdir()) - self._folders:
            shutil.rmtree(other)


def load(root: Path, limits: Limits) -> Datapath:
    check_kernel()
    bpffs.prepare(root)
    return Datapath(root, _adopt_capacities(root, limits).constants())


def check_kernel() -> None:
    release = os.uname().release
    if tuple(map(int, re.findall(r"\d+", release)[:2])) < OLDEST_KERNEL:
        raise DataplaneError(f"kernel {release} is older than {'.'.join(map(str, OLDEST_KERNEL))}")


def _pinned(root: Path, name: str) -> tuple[int, int] | None:
    """A map's id and capacity. Opening it checks its layout, which bcc does not."""
    if not (root / MAPS[name].pin).exists():
        return None
    with closing(Map(root, name)) as pinned:
        return pinned.id, pinned.capacity


def _adopt_capacities(root: Path, limits: Limits) -> Limits:
    # The index and the slots only make sense together.
    pair = [root / MAPS[name].pin for name in ("flows", "flow_index", "flow_cursor")]
    if not all(pin.exists() for pin in pair):
        for pin in pair:
            pin.unlink(missing_ok=True)
    for name, wanted in vars(limits).items():
        if (pinned := _pinned(root, name)) and pinned[1] != wanted:
            log.warning("the map %s is in use and keeps its size of %d, not %d", name, pinned[1], wanted)
            limits = replace(limits, **{name: pinned[1]})
    return limits


def _load_name(root: Path, source: str, constants: dict[str, int]) -> str:
    """Names all that a load depends on, down to the very maps that its programs use."""
    identity = [source, constants, [_pinned(root, name) for name in MAPS]]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _compile(root: Path, source: str, constants: dict[str, int]) -> Path:
    unfinished = root / "programs/unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    try:
        compile_and_pin(
            source + _size_assertions(), {**constants, "PIN_SUFFIX": f'"{PIN_SUFFIX}"'}, root, unfinished
        )
    except DataplaneError:
        shutil.rmtree(unfinished)
        raise
    return unfinished.rename(unfinished.with_name(_load_name(root, source, constants)))


def _size_assertions() -> str:
    """Has the compiler confirm that Python reads the structs as C does."""
    return "".join(
        f'\n_Static_assert(sizeof({name}) == {layout.size}, "{name} has hidden padding");'
        for name, layout in TYPES.items()
    )


def open_program(folder: Path, name: str) -> Program:
    descriptor = syscall.open_pin(folder / name)
    info = syscall.program_info(descriptor)
    return Program(name, descriptor, info.id, info.verified_instructions)
