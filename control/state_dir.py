"""The state folder, which one agent holds at a time."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from control.defaults import BPFFS_DIR, BPFFS_LINK, LOCK_FILE, NODE_NAME_FILE
from dataplane.errors import DataplaneError
from dataplane.files import write_atomically


class AgentRunsError(DataplaneError):
    """Another agent holds the state folder's lock."""


def open_in_state_dir(folder: Path, name: str) -> BinaryIO:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return (folder / name).open("w+b")
    except OSError as error:
        raise DataplaneError(f"--state-dir: cannot use {folder}: {error.strerror}") from None


def lock_state_dir(folder: Path) -> BinaryIO:
    """Take the state folder's lock, which lasts until the file is closed or the process ends."""
    lock = open_in_state_dir(folder, LOCK_FILE)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        raise AgentRunsError(f"an agent already runs with --state-dir {folder}") from None
    return lock


def point_to_pins(folder: Path, bpffs_dir: Path) -> None:
    """Link the state folder to the pins, so that dpctl finds the maps while the agent is down.

    A link that is right is left alone: its age tells whether an earlier release has run since.
    """
    if (folder / BPFFS_LINK).is_symlink() and (folder / BPFFS_LINK).readlink() == bpffs_dir:
        return
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / BPFFS_LINK).unlink(missing_ok=True)
    (folder / BPFFS_LINK).symlink_to(bpffs_dir)


def name_node(folder: Path, name: str) -> None:
    """Note the node's name, so that the plugin can name an agent that does not answer."""
    with suppress(OSError):  # a full folder must not stop the agent
        write_atomically(folder / NODE_NAME_FILE, name.encode(), 0o600)


def last_pin_folder(folder: Path) -> Path:
    """The last agent's --bpffs-dir, or else the default."""
    link = folder / BPFFS_LINK
    return link.resolve() if os.path.islink(link) else Path(BPFFS_DIR)  # noqa: PTH114, since Path's may raise
