"""The folder that holds the pins."""

import ctypes
import os
from pathlib import Path

from dataplane.errors import DataplaneError

_BPF_FS_MAGIC = 0xCAFE4A11
_USUAL_MOUNT = Path("/sys/fs/bpf")

_libc = ctypes.CDLL(None, use_errno=True)


def is_on_bpffs(path: Path) -> bool:
    status = (ctypes.c_ulong * 32)()  # struct statfs, which starts with the type
    return bool(_libc.statfs(os.fsencode(path), status) == 0 and status[0] & 0xFFFFFFFF == _BPF_FS_MAGIC)


def prepare(folder: Path) -> None:
    """Make `folder`, first mounting a bpffs for it if it would not lie on one."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    try:
        if not is_on_bpffs(existing):
            _mount(_USUAL_MOUNT if folder.is_relative_to(_USUAL_MOUNT) else folder)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise DataplaneError(f"no BPF file system at {folder}: {error.strerror}") from None


def _mount(point: Path) -> None:
    point.mkdir(parents=True, exist_ok=True)
    if any(point.iterdir()):
        raise DataplaneError(f"no BPF file system at {point}, and mounting one would hide its files")
    if _libc.mount(b"bpf", os.fsencode(point), b"bpf", 0, b"mode=700") != 0:
        raise OSError(ctypes.get_errno(), f"mounting one failed: {os.strerror(ctypes.get_errno())}")
