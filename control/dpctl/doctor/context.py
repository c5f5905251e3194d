"""Gathers what the checks are given: the agent's snapshot, its folders and the node's pods."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec

from control.defaults import CNI_CONF_DIR
from control.dpctl.client import ask_agent
from control.snapshot import Desired, Snapshot, own_namespace
from control.state_dir import last_pin_folder
from dataplane.cni.ipam import Assignments, Attachment, DamagedFileError
from dataplane.cni.rebuild import with_unrecorded
from dataplane.errors import DataplaneError
from dataplane.limits import Limits

_TIMEOUT_SECONDS = 15


class CannotCheckError(Exception):
    """A check needs what only a running agent knows."""


@dataclass
class CheckContext:
    """What a check knows of the node. Checks may add remarks for the user to `notes`.

    If the agent gave no `snapshot`, `snapshot_error` says why, and `agent` and `desired` raise
    CannotCheckError.
    """

    state_dir: Path
    snapshot: Snapshot | None
    snapshot_error: str = ""
    given_cni_conf_dir: Path | None = None
    named_peers: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)

    @property
    def agent(self) -> Snapshot:
        if self.snapshot is None:
            raise CannotCheckError("the agent does not answer")
        return self.snapshot

    @property
    def desired(self) -> Desired:
        if self.agent.desired is None:
            raise CannotCheckError("the agent has not set this node up yet")
        return self.agent.desired

    @property
    def cni_conf_dir(self) -> Path:
        return self.given_cni_conf_dir or Path(self.snapshot.cni_conf_dir if self.snapshot else CNI_CONF_DIR)

    @property
    def pins(self) -> Path:
        return last_pin_folder(self.state_dir)

    @cached_property
    def recorded(self) -> list[Attachment]:
        """The pods in IPAM's state file, or none if it is damaged."""
        assignments = Assignments(self.state_dir, Limits())
        with suppress(DamagedFileError):
            assignments.load()
        return list(assignments.attachments.values())

    @cached_property
    def pods(self) -> list[Attachment]:
        return [attachment for attachment in with_unrecorded(self.recorded) if attachment.complete]


def connect(state_dir: Path, cni_conf_dir: Path | None = None, peers: tuple[str, ...] = ()) -> CheckContext:
    """Ask the agent for its snapshot, and build the context with or without it."""
    try:
        snapshot = msgspec.convert(ask_agent(state_dir, "facts", timeout=_TIMEOUT_SECONDS), Snapshot)
    except DataplaneError as error:
        return CheckContext(state_dir, None, str(error), cni_conf_dir, peers)
    except msgspec.ValidationError as error:
        snapshot_error = f"the agent and dpctl are of different versions: {error}"
        return CheckContext(state_dir, None, snapshot_error, cni_conf_dir, peers)
    if snapshot.namespace != own_namespace():
        raise DataplaneError(
            f"the agent of {state_dir} runs in another network namespace: run dpctl on its node or in its pod"
        )
    return CheckContext(state_dir, snapshot, "", cni_conf_dir, peers)
