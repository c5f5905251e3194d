"""Finding all that the eBPF backend left, of any version, and nothing of others."""

import shutil
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from pyroute2 import IPRoute

from dataplane.ebpf.coexistence import detour, former_masquerade, kube_proxy_bypass, on_link
from dataplane.ebpf.hooks import tc, xdp
from dataplane.ebpf.load import bpffs
from dataplane.kernel.netfilter.removal import nftables_table
from dataplane.kernel.tags import POD_LINK_PREFIX
from dataplane.layout import MAP_PIN
from dataplane.leftover import Leftover, emptied_folder


def programs_run(iproute: IPRoute) -> bool:
    """Whether any link has a filter of ours. Asking needs neither bpf(2) nor the pins."""
    return any(tc.is_attached(iproute, ifindex) for ifindex, _ in socket.if_nameindex())


def leftovers(iproute: IPRoute, root: Path) -> list[Leftover]:
    """Lists what there is to remove, in order.

    Hooks come before pins, without which they would lose their tail calls and drop packets.
    """
    return [
        *nftables_table(kube_proxy_bypass.TABLE_NAME),
        *former_masquerade.leftovers(),
        *on_link.leftovers(iproute),
        *_attachments(iproute),
        *detour.leftovers(iproute),
        *_pins(root),
    ]


def _attachments(iproute: IPRoute) -> Iterator[Leftover]:
    # Pods' links first: while their packets take our way, the replies must too.
    for ifindex, name in sorted(socket.if_nameindex(), key=lambda link: not _is_pods(link[1])):
        with suppress(PermissionError):  # who may not use bpf(2) has attached nothing
            if not _is_pods(name) and xdp.is_attached(iproute, ifindex):
                yield Leftover("XDP program", name, partial(xdp.detach, iproute, ifindex))
        if tc.is_attached(iproute, ifindex):
            yield Leftover("tc filters", name, partial(tc.detach, iproute, ifindex))


def _is_pods(link_name: str) -> bool:
    return link_name.startswith(POD_LINK_PREFIX)


def _pins(root: Path) -> list[Leftover]:
    found = []
    if bpffs.is_on_bpffs(root):
        for path in sorted(root.iterdir()):
            if path.name == "programs":
                found.append(Leftover("pins", str(path), partial(shutil.rmtree, path)))
            elif MAP_PIN.fullmatch(path.name) and not path.is_dir():
                found.append(Leftover("pin", str(path), path.unlink))
        found += emptied_folder(root, found)
    point = bpffs.own_mount(root)
    # Others may have begun to pin there.
    if point and {leftover.name for leftover in found}.issuperset(map(str, bpffs.contents(point))):
        found.append(Leftover("mount", str(point), partial(bpffs.unmount, point)))
    return found
