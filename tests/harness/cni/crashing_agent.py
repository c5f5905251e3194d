"""An agent that is killed during its first ADD, right after the step named on the command line."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_network
from pathlib import Path

from dataplane.cni.ipam import Assignments
from dataplane.cni.pods import Pods
from dataplane.cni.server import CniServer
from dataplane.limits import Limits
from dataplane.node import host_end
from dataplane.node.pod_end import PodEnd
from tests.harness.cni.node import V4, V6, RecordingProgrammer

STEPS = {
    "drafted": (os, "fsync"),
    "recorded": (Assignments, "put"),
    "created": (host_end, "create"),
    "backend": (RecordingProgrammer, "add_pod"),
    "host end": (host_end, "configure_host_end"),
    "pod end": (PodEnd, "configure"),
    "complete": (Pods, "handle"),
}


def die_after(owner, name):
    step = getattr(owner, name)

    def fatal_step(*arguments):
        step(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(owner, name, fatal_step)


if __name__ == "__main__":
    state_dir = Path(sys.argv[1])
    die_after(*STEPS[sys.argv[2]])
    pods, thread = Pods(state_dir, Limits(), RecordingProgrammer()), ThreadPoolExecutor(1)
    thread.submit(pods.adopt).result()
    pods.configure((ip_network(V4), ip_network(V6)), 1500)
    CniServer(state_dir, Limits(), lambda request: thread.submit(pods.handle, request).result()).start()
    signal.alarm(60)
    signal.pause()
