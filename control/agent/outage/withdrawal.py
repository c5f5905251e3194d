"""Taking frontends out of whichever datapath runs, of either backend and any release, without opening it."""

from collections.abc import Iterator, Set
from pathlib import Path

from dataplane.ebpf import syscall
from dataplane.ebpf.coexistence import on_link
from dataplane.ebpf.load import bpffs
from dataplane.kernel.netfilter.command import run_nft
from dataplane.layout import MAPS
from dataplane.nftables import dump
from dataplane.nftables.removal import is_present
from dataplane.nftables.ruleset.names import TABLE
from dataplane.state import FrontendKey


def withdraw_frontends(keys: Set[FrontendKey], bpffs_dir: Path) -> set[FrontendKey]:
    """New connections to them then pass untranslated. Returns those that were there."""
    on_link.withdraw(keys)
    return {*_withdraw_from_maps(keys, bpffs_dir), *_withdraw_from_table(keys)}


def _withdraw_from_maps(keys: Set[FrontendKey], bpffs_dir: Path) -> Iterator[FrontendKey]:
    layout = MAPS["frontends"].key
    for pin in bpffs_dir.glob("frontends_v*") if bpffs.is_on_bpffs(bpffs_dir) else ():
        with syscall.opened(pin) as descriptor:
            info = syscall.map_info(descriptor)
            for key in keys if info.key_size == layout.size else ():
                if syscall.lookup(descriptor, raw := layout.encode(key._asdict()), info.value_size):
                    syscall.delete(descriptor, raw)
                    yield key


def _withdraw_from_table(keys: Set[FrontendKey]) -> Iterator[FrontendKey]:
    """Every rule begins with a lookup in `sizes`."""
    for key in keys & dump.frontends().keys() if is_present() else ():
        address, port, protocol = key
        element = f"sizes{address.version} {{ {address} . {protocol.value} . {port} }}"
        # With `add table`, `run_nft` supplies what it needs and an earlier release's table lacks.
        run_nft(f"add table {TABLE}\ndelete element {TABLE} {element}\n")
        yield key
