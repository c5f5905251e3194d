"""The XDP program on the uplinks."""

import errno
import os
from collections.abc import Collection
from enum import Enum
from typing import Any

from pyroute2 import IPRoute

from dataplane.ebpf import syscall
from dataplane.ebpf.load.loader import Datapath
from dataplane.errors import DataplaneError
from dataplane.kernel.nlmsg import explained
from dataplane.state import Uplink

PROGRAM = "dataplane_xdp"

_IF_NONE_ATTACHED, _IN_DRIVER = 1, 4


class XdpMode(Enum):
    """The values of --xdp."""

    OFF = "off"
    AUTO = "auto"
    ON = "on"


class Xdp:
    """Loads the XDP program and keeps it on the uplinks.

    Attaching resets some NICs, so a link that has refused is not asked again until it changes.
    """

    def __init__(self, datapath: Datapath, iproute: IPRoute, mode: XdpMode) -> None:
        self._datapath, self._iproute, self._mode = datapath, iproute, mode
        self._refusals: dict[Uplink, str] = {}
        self._attached: list[str] = []
        self._unavailable = "--xdp is off" if mode is XdpMode.OFF else self._load()

    def attach(self, uplinks: Collection[Uplink]) -> None:
        """Attaches wherever the program is missing. Raises if the mode is `on` and a link refuses."""
        refusals = {link: why for link, why in self._refusals.items() if link in uplinks}
        for link in uplinks:
            if self._unavailable:
                detach(self._iproute, link.ifindex)
            elif link not in refusals or self._mode is XdpMode.ON:
                try:
                    self._attach(link)
                    refusals.pop(link, None)
                except DataplaneError as error:
                    refusals[link] = str(error)
        self._refusals = refusals
        self._attached = [link.name for link in uplinks if not self._unavailable and link not in refusals]
        if refusals and self._mode is XdpMode.ON:
            raise DataplaneError(f"--xdp on: {'; '.join(refusals.values())}")

    def describe(self) -> dict[str, Any]:
        return {
            "links": self._attached,
            "reason": self._unavailable or "; ".join(self._refusals.values()) or None,
        }

    def _load(self) -> str | None:
        """Loads the program. Returns why it is unavailable, or None."""
        try:
            self._datapath.load_unit("xdp.c")
        except DataplaneError as error:
            if self._mode is XdpMode.ON:
                raise DataplaneError(f"--xdp on: {error}") from error
            return str(error)
        return None

    def _attach(self, link: Uplink) -> None:
        program = self._datapath.programs[PROGRAM]
        with explained(f"attach XDP in the driver of {link.name}"):
            present = _attached_id(self._iproute, link.ifindex)
            if present and present != program.id and not _is_ours(present):
                raise DataplaneError(f"{link.name} has another XDP program")
            if present != program.id:
                set_program(
                    self._iproute, link.ifindex, program.descriptor, 0 if present else _IF_NONE_ATTACHED
                )


def is_attached(iproute: IPRoute, ifindex: int) -> bool:
    with explained(f"read link {ifindex}", tolerate=(errno.ENODEV,)):
        present = _attached_id(iproute, ifindex)
        return bool(present and _is_ours(present))
    return False


def detach(iproute: IPRoute, ifindex: int) -> None:
    """Takes the XDP program off a link, if it is ours."""
    if is_attached(iproute, ifindex):
        with explained(f"detach XDP from link {ifindex}", tolerate=(errno.ENODEV,)):
            set_program(iproute, ifindex, -1)


def set_program(iproute: IPRoute, ifindex: int, descriptor: int, flags: int = 0) -> None:
    attributes = [("IFLA_XDP_FD", descriptor), ("IFLA_XDP_FLAGS", _IN_DRIVER | flags)]
    iproute.link("set", index=ifindex, xdp={"attrs": attributes})


def _attached_id(iproute: IPRoute, ifindex: int) -> int | None:
    found = iproute.link("get", index=ifindex)[0].get_nested("IFLA_XDP", "IFLA_XDP_PROG_ID")
    return int(found) if found else None


def _is_ours(program_id: int) -> bool:
    descriptor = syscall.open_program(program_id)
    try:
        return syscall.program_info(descriptor).name == PROGRAM
    finally:
        os.close(descriptor)
