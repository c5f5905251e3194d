"""The program on the pod's end of each netkit pair.

It only shortens the way to the uplink, and the tc hooks still take every packet that it passes. So it is
attached only while the agent runs, and leaves nothing behind to upgrade or remove.
"""

import errno
import os

from dataplane.ebpf import syscall
from dataplane.ebpf.load.loader import Datapath
from dataplane.errors import DataplaneError
from dataplane.problems import Problems
from dataplane.state import PodLink

PROGRAM = "from_netkit_pod"

_BPF_NETKIT_PEER = 55
# The link is a veth, it has gone, or the kernel knows no netkit.
_NOT_NETKIT = (errno.ENXIO, errno.ENODEV, errno.EINVAL)


class Netkit:
    """Loads the program, and attaches it to the pods that have a netkit pair."""

    def __init__(self, datapath: Datapath, problems: Problems) -> None:
        self._datapath, self._problems = datapath, problems
        self._links: dict[int, int] = {}  # descriptors, by ifindex
        try:
            datapath.load_unit("netkit.c")
        except DataplaneError as error:
            problems.set(self, f"--pod-link netkit gains nothing: {error}")

    def attach(self, pod: PodLink) -> None:
        program = self._datapath.programs.get(PROGRAM)
        if not program or pod.ifindex in self._links:
            return
        try:
            self._links[pod.ifindex] = syscall.create_link(program.descriptor, pod.ifindex, _BPF_NETKIT_PEER)
        except OSError as error:
            if error.errno not in _NOT_NETKIT:
                self._problems.set(
                    (self, pod.ifindex), f"cannot attach to netkit {pod.name}: {error.strerror}"
                )

    def detach(self, pod: PodLink) -> None:
        self._problems.clear((self, pod.ifindex))
        if pod.ifindex in self._links:
            os.close(self._links.pop(pod.ifindex))
