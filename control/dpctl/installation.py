"""Finds and removes all that agents have made on this node, for `dpctl uninstall`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pyroute2 import IPRoute, NetlinkError

from control.defaults import (
    API_SERVICE_FILE,
    BPFFS_LINK,
    FLOW_LOSSES_FILE,
    GRAPH_FILE,
    HANDOVER_FILE,
    HEALTH_FILE,
    LEARNED_FILE,
    LOCK_FILE,
    MANIFESTS_FILE,
    NETWORK_JOURNAL,
    NODE_NAME_FILE,
    PODS_JOURNAL,
    POLICY_JOURNAL,
    PORTS_SOCKET,
    QUERY_SOCKET,
)
from control.leftovers import ebpf_leftovers, netlink_leftovers
from control.state_dir import AgentRunsError, last_pin_folder, lock_state_dir
from dataplane.addresses import Address
from dataplane.cni.install import CONFLIST_NAME, installed_plugins
from dataplane.cni.ipam import STATE_FILE, Assignments, Attachment
from dataplane.cni.pending_deletes import PENDING_DELETES_FOLDER
from dataplane.cni.rebuild import with_unrecorded
from dataplane.cni.server import SOCKET_NAME
from dataplane.errors import DataplaneError, require_root
from dataplane.files import temporary_path
from dataplane.kernel import sysctl
from dataplane.leftover import Leftover, emptied_folder
from dataplane.limits import Limits
from dataplane.nftables.conntrack.missed_flows import ENDED_FLOWS_FILE
from dataplane.node import removal
from dataplane.node.encryption import removal as encryption
from dataplane.policy.secondary import enforcer

# By name, since the user may have given a folder that holds other things too.
_STATE_FILES = (
    QUERY_SOCKET,
    SOCKET_NAME,
    STATE_FILE,
    sysctl.OVERRIDES_FILE,
    MANIFESTS_FILE,
    API_SERVICE_FILE,
    BPFFS_LINK,
    FLOW_LOSSES_FILE,
    ENDED_FLOWS_FILE,
    LEARNED_FILE,
    GRAPH_FILE,
    f"{GRAPH_FILE}-journal",
    HANDOVER_FILE,
    NETWORK_JOURNAL,
    POLICY_JOURNAL,
    PODS_JOURNAL,
    HEALTH_FILE,
    NODE_NAME_FILE,
    PORTS_SOCKET,
    LOCK_FILE,
)
_PODS_NAMED = 3


class Folders(NamedTuple):
    """The folders that the agent was given."""

    state: Path
    bpffs: Path | None
    cni_conf: Path
    cni_bin: Path


class RemovedItem(NamedTuple):
    """One thing that was removed, or would be. `error` says why its removal failed."""

    kind: str
    name: str
    error: str | None = None


class UninstallReport(NamedTuple):
    """What was removed, and the `obstacles` that stop an uninstall without --force."""

    obstacles: list[str]
    items: list[RemovedItem]


def remove_installation(folders: Folders, *, dry_run: bool, force: bool) -> UninstallReport:
    """Remove all that agents have made.

    A failure stops no other removal, but keeps the state folder, which a second run needs.
    """
    require_root("look at and remove what the agent made")
    with ExitStack() as stack:
        iproute, pods = stack.enter_context(IPRoute()), _attachments(folders.state)
        obstacles = [*_lock_out_agents(stack, folders.state), *_remaining_pods(pods)]
        if obstacles and not (force or dry_run):
            raise DataplaneError(f"{'; '.join(obstacles)}. --force goes on regardless")
        act = _list_only if dry_run else _remove
        try:
            items = list(map(act, _on_the_node(folders, iproute, pods)))
        except OSError as error:
            raise DataplaneError(f"cannot find what the agent made: {error}") from None
        if not any(item.error for item in items):
            items += map(act, _in_state_folder(folders.state))
    return UninstallReport(obstacles, items)


def _list_only(leftover: Leftover) -> RemovedItem:
    return RemovedItem(leftover.kind, leftover.name)


def _remove(leftover: Leftover) -> RemovedItem:
    try:
        leftover.remove()
    except (DataplaneError, OSError, NetlinkError) as error:
        return RemovedItem(leftover.kind, leftover.name, str(error))
    return RemovedItem(leftover.kind, leftover.name)


def _attachments(state_dir: Path) -> list[Attachment]:
    assignments = Assignments(state_dir, Limits())
    with suppress(DataplaneError):
        assignments.load()
    return with_unrecorded(assignments.attachments.values())


def _lock_out_agents(stack: ExitStack, state_dir: Path) -> list[str]:
    try:
        if (state_dir / LOCK_FILE).exists():
            stack.enter_context(lock_state_dir(state_dir))
    except AgentRunsError:
        return ["an agent runs, and would put everything back: stop it first"]
    return []


def _remaining_pods(attachments: list[Attachment]) -> list[str]:
    names = {item.veth.name: str(item) for item in attachments}
    if not (pods := sorted(names.get(link, link) for link in removal.pod_links())):
        return []
    listed = ", ".join([*pods[:_PODS_NAMED], "..."] if len(pods) > _PODS_NAMED else pods)
    return [f"{len(pods)} pod(s) would lose their network ({listed}): drain the node first"]


def _on_the_node(folders: Folders, iproute: IPRoute, attachments: list[Attachment]) -> list[Leftover]:
    """List what to remove outside the state folder. The conflist is first, so that no new pods come."""
    sysctl.load_overrides(folders.state)
    held: set[Address] = {a for item in attachments for a in item.link.addresses}
    return [
        *_files(folders.cni_conf / CONFLIST_NAME),
        *ebpf_leftovers(iproute, (folders.bpffs or last_pin_folder(folders.state)).resolve()),
        *netlink_leftovers(),
        *enforcer.leftovers(item.veth.netns for item in attachments),
        *removal.leftovers(iproute, held),
        *encryption.leftovers(iproute),
        *sysctl.leftovers("node"),
        *_files(*installed_plugins(folders.cni_bin)),
    ]


def _in_state_folder(folder: Path) -> list[Leftover]:
    found = list(_files(*(folder / name for name in _STATE_FILES)))
    if (pending_deletes := folder / PENDING_DELETES_FOLDER).is_dir():
        found.insert(0, Leftover("folder", str(pending_deletes), partial(shutil.rmtree, pending_deletes)))
    return [*found, *emptied_folder(folder, found)] if found else []


def _files(*paths: Path) -> Iterator[Leftover]:
    """Yield the files that exist, and any temporary copies that a killed agent has left."""
    for path in paths:
        for each in filter(os.path.lexists, (path, temporary_path(path))):
            yield Leftover("file", str(each), partial(each.unlink, missing_ok=True))
