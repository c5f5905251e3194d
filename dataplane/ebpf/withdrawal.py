"""Taking frontends out of the pinned maps of any release, without loading a program."""

from collections.abc import Iterator, Set
from pathlib import Path

from dataplane.ebpf import syscall
from dataplane.ebpf.coexistence import on_link
from dataplane.ebpf.load import bpffs
from dataplane.layout import MAPS
from dataplane.state import FrontendKey


def withdraw_frontends(keys: Set[FrontendKey], bpffs_dir: Path) -> Iterator[FrontendKey]:
    """Delete these frontends, and yield those that were there."""
    on_link.withdraw(keys)
    layout = MAPS["frontends"].key
    for pin in bpffs_dir.glob("frontends_v*") if bpffs.is_on_bpffs(bpffs_dir) else ():
        with syscall.opened(pin) as descriptor:
            info = syscall.map_info(descriptor)
            for key in keys if info.key_size == layout.size else ():
                if syscall.lookup(descriptor, raw := layout.encode(key._asdict()), info.value_size):
                    syscall.delete(descriptor, raw)
                    yield key
