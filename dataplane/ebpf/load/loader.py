"""Gets the programs and maps into the kernel, or finds them there.

A load is the result of one compilation: a folder of pinned programs, named by a hash of all that they depend
on. The maps are pinned beside those folders, and outlive them.
"""

import errno
import hashlib
import json
import logging
import mmap
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from dataplane.c_sources import SOURCE_FOLDER, joined_source, program_types
from dataplane.ebpf import syscall
from dataplane.ebpf.load import bpffs, migration, resizing
from dataplane.ebpf.load.compilation import compile_and_pin
from dataplane.ebpf.load.migration import PreviousTable
from dataplane.ebpf.map_sizes import PINS, RINGS, SMALLEST_MAPS, constants_for
from dataplane.ebpf.maps import Map
from dataplane.ebpf.ring import Ring
from dataplane.errors import DataplaneError
from dataplane.layout import MAP_PIN, MAPS, TYPES, parse_enums
from dataplane.limits import Limits

log = logging.getLogger(__name__)

_STAGES = parse_enums((SOURCE_FOLDER / "lib/stage.h").read_text())["stage"]


@dataclass(frozen=True)
class Program:
    """A loaded program, with an open descriptor."""

    name: str
    descriptor: int
    id: int
    verified_instructions: int


class Datapath:
    """The loaded programs and their maps.

    Maps that are pinned under `root` are adopted. So are programs, if their source is the same.
    """

    def __init__(self, root: Path, limits: Limits) -> None:
        self._root, self._constants = root, constants_for(limits)
        self._folders: set[Path] = set()
        self._pins: dict[Path, int] = {}
        self.programs: dict[str, Program] = {}
        self._adding = threading.Lock()  # to `programs`
        self._resized = resizing.unpin_resized(root, self._constants)
        self._previous = migration.set_aside(root, self._constants)
        self._load = self.load_unit("datapath.c")
        maps = {name: self._pins[root / spec.pin] for name, spec in MAPS.items()}
        require_commands(maps, self.programs["describe_slot"].descriptor)
        self.maps = {name: Map(root, name) for name in MAPS}
        self.maps["flow_layout"].put(0, {"text": migration.description()})
        if self._previous and (self._load / "migrate_next").exists():
            migration.expose_previous_index(root, self._load)
        else:
            self._release_previous()

    def open_ring(self, name: str, stride: int) -> Ring:
        return Ring(self._root / PINS[name], stride)

    def map_memory(self) -> dict[str, int]:
        """The bytes that each map takes.

        It is empty on kernels that only estimate that from a map's capacity.
        """
        pins = {name: self._pins[self._root / PINS[name]] for name in PINS}
        sizes = {name: syscall.memory_of(descriptor) for name, descriptor in pins.items()}
        are_estimates = all(size % mmap.PAGESIZE == 0 for size in sizes.values())
        return {} if are_estimates else sizes

    def load_unit(self, unit: str) -> Path:
        """Loads one C file with its includes, unless that is pinned already. Returns the load's folder."""
        source = joined_source(unit)
        folder = self._root / "programs" / _load_name(self._root, source, self._constants)
        if not folder.exists():
            previous = self._previous if unit == "datapath.c" else None
            folder = _compile(self._root, source, self._constants, previous)
        self._folders.add(folder)
        pins = [*folder.iterdir(), *(self._root / pin for pin in PINS.values())]
        lasting = (pin for pin in pins if pin.name not in migration.MIGRATION_PROGRAMS)
        self._pins |= {pin: syscall.open_pin(pin) for pin in lasting if pin not in self._pins}
        with self._adding:
            self.programs = self.programs | _open_programs(folder, source)
        return folder

    def load_unpinned(self, unit: str) -> None:
        """Loads one C file whose programs are never attached, and so need not outlive the agent.

        It may run beside the thread that calls the other methods, but not beside itself.
        """
        source, folder = joined_source(unit), self._root / "programs/unpinned"
        shutil.rmtree(folder, ignore_errors=True)
        try:
            folder.mkdir(parents=True)
            # bcc would make an empty map in place of one whose pin is lost, so it gets pins of its own.
            for pin, descriptor in self._pins.copy().items():
                if pin.parent == self._root:
                    syscall.pin(descriptor, folder / pin.name)
            compile_and_pin(source, self._constants, folder, folder)
            with self._adding:
                self.programs = self.programs | _open_programs(folder, source)
        except OSError as error:
            raise DataplaneError(f"cannot load {unit} in {folder}: {error.strerror}") from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def restore_pins(self) -> None:
        """Pins again what has lost its pin. Our descriptors keep it alive, but only while the agent runs."""
        if lost := [pin for pin in self._pins if not pin.exists()]:
            bpffs.prepare(self._root)
            for pin in lost:
                pin.parent.mkdir(parents=True, exist_ok=True)
                syscall.pin(self._pins[pin], pin)
            log.warning("pinned %d maps and programs in %s again", len(lost), self._root)

    def take_over(self) -> None:
        """Have the hooks of other loads hand their packets to this one, so that no two serve one flow."""
        resized, self._resized = self._resized, []
        resizing.copy_entries(resized, self.maps)
        number, own = TYPES["u32"].encode, self._load / "stages"
        syscall.delete(self._pins[own], number(_STAGES.index("successor")))
        for pin in set(self._root.glob("programs/*/stages")) - {own}:
            with syscall.opened(pin) as stages:
                entry = number(self.programs["take_over"].descriptor)
                syscall.update(stages, number(_STAGES.index("successor")), entry)

    def drop_other_loads(self) -> None:
        """Migrates the remaining flows, and unpins other loads and other layouts' maps.

        Call it only once every hook has moved: a hook whose load is unpinned loses its tail calls.
        """
        if self._previous:
            migration.migrate_all(self._root, self._load, self._previous)
            self._release_previous()
        for other in set((self._root / "programs").iterdir()) - self._folders:
            shutil.rmtree(other)
        for pin in self._root.iterdir():
            if MAP_PIN.fullmatch(pin.name) and pin.name not in PINS.values() and not pin.is_dir():
                pin.unlink()

    def _release_previous(self) -> None:
        migration.release(self._root, self._load, _STAGES.index("migrate"))
        self._previous = None


def load(root: Path, limits: Limits) -> Datapath:
    bpffs.prepare(root)
    return Datapath(root, limits)


def try_loading() -> None:
    """Load with the smallest maps, on a BPF file system that is gone afterwards."""
    with TemporaryDirectory() as folder:
        bpffs.prepare(root := Path(folder))
        try:
            Datapath(root, SMALLEST_MAPS)
        finally:
            if bpffs.own_mount(root):
                bpffs.unmount(root)


def _pinned(root: Path, name: str) -> tuple[int, int] | None:
    """A map's id and capacity. Opening it checks its layout, which bcc does not."""
    if not (root / MAPS[name].pin).exists():
        return None
    with closing(Map(root, name)) as pinned:
        return pinned.id, pinned.capacity


def _ring_ids(root: Path) -> list[int]:
    ids = []
    for name in RINGS:
        with suppress(FileNotFoundError):
            ids.append(syscall.pinned_map_info(root / PINS[name]).id)
    return ids


def _load_name(root: Path, source: str, constants: dict[str, int]) -> str:
    """Names all that a load depends on, down to the very maps that its programs use."""
    identity = [source, constants, [_pinned(root, name) for name in MAPS], _ring_ids(root)]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]


def _compile(root: Path, source: str, constants: dict[str, int], previous: PreviousTable | None) -> Path:
    unfinished = root / "programs/unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir(parents=True)
    text = source + _size_assertions()
    defined: dict[str, int | str] = {**constants}
    if previous:  # migrate.c adds programs and changes none, so the load keeps its name
        text, defined = f"{text}\n{joined_source('migrate.c')}", defined | previous.constants
    try:
        compile_and_pin(text, defined, root, unfinished)
    except DataplaneError:
        shutil.rmtree(unfinished)
        raise
    return unfinished.rename(unfinished.with_name(_load_name(root, source, constants)))


def _size_assertions() -> str:
    """C text that has the compiler confirm the structs' sizes as Python reads them."""
    return "".join(
        f'\n_Static_assert(sizeof({name}) == {layout.size}, "{name} has hidden padding");'
        for name, layout in TYPES.items()
    )


def _open_programs(folder: Path, source: str) -> dict[str, Program]:
    return {name: open_program(folder, name) for name in program_types(source)}


def open_program(folder: Path, name: str) -> Program:
    descriptor = syscall.open_pin(folder / name)
    info = syscall.program_info(descriptor)
    return Program(name, descriptor, info.id, info.verified_instructions)


_ENOTSUPP = 524  # the kernel's own, which has no name outside it
_UNSUPPORTED = (errno.EINVAL, errno.EOPNOTSUPP, _ENOTSUPP)
_WRITTEN_IN_BATCHES, _DELETED_IN_BATCHES = ("array", "hash", "lpm_trie"), ("hash", "lpm_trie")
_CONTEXT_SIZE = 192  # struct __sk_buff


def require_commands(maps: Mapping[str, int], describe_slot: int) -> None:
    """Raises if the kernel lacks a command of bpf(2) that the agent needs.

    The arguments are descriptors. It changes nothing, since the batches are empty and `describe_slot` only
    reads.
    """
    for kind, descriptor in {MAPS[name].type: each for name, each in maps.items()}.items():
        with _required(f"BPF_MAP_LOOKUP_BATCH for maps of type {kind}"):
            syscall.lookup_batch(descriptor, None, 0, 0, 0)
        if kind in _WRITTEN_IN_BATCHES:
            with _required(f"BPF_MAP_UPDATE_BATCH for maps of type {kind}"):
                syscall.update_batch(descriptor, b"", b"", 0)
        if kind in _DELETED_IN_BATCHES:
            with _required(f"BPF_MAP_DELETE_BATCH for maps of type {kind}"):
                syscall.delete_batch(descriptor, b"", 0)
    with _required("BPF_PROG_TEST_RUN"):
        request = TYPES["struct describe_request"].encode({})
        syscall.test_run(describe_slot, request, context=bytes(_CONTEXT_SIZE))


@contextmanager
def _required(command: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fault = (
            f"the kernel lacks {command}" if error.errno in _UNSUPPORTED else f"{command}: {error.strerror}"
        )
        raise DataplaneError(fault) from None
