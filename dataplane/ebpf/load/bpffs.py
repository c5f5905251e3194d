"""The folder that holds the pins."""

import ctypes
import os
import re
from pathlib import Path

from dataplane.errors import DataplaneError
from dataplane.leftover import remove_if_empty

_BPF_FS_MAGIC = 0xCAFE4A11
_USUAL_MOUNT = Path("/sys/fs/bpf")
_OUR_SOURCE = b"dataplane"  # tells our mount from others'
_KERNELS_OWN_FILES = {"maps.debug", "progs.debug"}

_libc = ctypes.CDLL(None, use_errno=True)


def is_on_bpffs(path: Path) -> bool:
    status = (ctypes.c_ulong * 32)()  # struct statfs, which starts with the type
    return bool(_libc.statfs(os.fsencode(path), status) == 0 and status[0] & 0xFFFFFFFF == _BPF_FS_MAGIC)


def prepare(folder: Path) -> None:
    """Make `folder`, first mounting a bpffs for it if it would not lie on one."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        if not is_on_bpffs(existing):
            _mount(_mount_point(folder), _OUR_SOURCE)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise DataplaneError(f"no BPF file system at {folder}: {error.strerror}") from None


def provide_for_node() -> None:
    """Mount the usual one as an init system would. It is the node's from then on, and no uninstall's."""
    try:
        if not is_on_bpffs(_USUAL_MOUNT):
            _mount(_USUAL_MOUNT, b"bpf")
    except OSError as error:
        raise DataplaneError(f"no BPF file system at {_USUAL_MOUNT}: {error.strerror}") from None


def own_mount(folder: Path) -> Path | None:
    """Where `prepare` has mounted a bpffs for `folder`, if it has."""
    point = _mount_point(folder)
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % ord(found[0]), os.fsencode(point))
    mounts = Path("/proc/self/mounts").read_bytes().split(b"\n")
    return point if any(line.startswith(b"%s %s bpf " % (_OUR_SOURCE, escaped)) for line in mounts) else None


def contents(point: Path) -> list[Path]:
    return [path for path in point.iterdir() if path.name not in _KERNELS_OWN_FILES]


def unmount(point: Path) -> None:
    if _libc.umount(os.fsencode(point)) != 0:
        raise DataplaneError(f"cannot unmount {point}: {os.strerror(ctypes.get_errno())}")
    remove_if_empty(point)


def _mount_point(folder: Path) -> Path:
    return _USUAL_MOUNT if folder.is_relative_to(_USUAL_MOUNT) else folder


def _mount(point: Path, source: bytes) -> None:
    point.mkdir(parents=True, exist_ok=True)
    if any(point.iterdir()):
        raise DataplaneError(f"no BPF file system at {point}, and mounting one would hide its files")
    if _libc.mount(source, os.fsencode(point), b"bpf", 0, b"mode=700") != 0:
        code = ctypes.get_errno()
        remove_if_empty(point)
        raise OSError(code, f"mounting one failed: {os.strerror(code)}")
