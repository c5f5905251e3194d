"""The namespaces around a whole lab: no way to the machine's network, and one kill ends it all."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

_MARKER = Path("/run/dataplane-lab-sandbox")


def is_inside() -> bool:
    return _MARKER.exists()


def wrap(command: Sequence[str]) -> list[str]:
    """The command line that runs `command` in a new sandbox, with a private /run."""
    unshare = ["unshare", "--mount", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    return [*unshare, sys.executable, "-m", __name__, *command]


def run(command: Sequence[str]) -> int:
    """Run `command` in a new sandbox, which cannot outlive this call or this process."""
    with subprocess.Popen(["setpriv", "--pdeathsig=KILL", *wrap(command)]) as sandbox:
        try:
            return sandbox.wait()
        finally:
            sandbox.kill()


def _run_as_init(command: Sequence[str]) -> NoReturn:
    """Be process 1: prepare the sandbox, run `command`, and reap orphans until it ends."""
    if os.getpid() != 1:
        sys.exit("this module only runs as the first process of a new sandbox")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "lab", "/run"], check=True)
    # In every namespace, this folder would show the machine's links, and its eth0 would pass for the lab's.
    subprocess.run(["mount", "-t", "tmpfs", "-o", "ro", "lab", "/sys/class/net"], check=True)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _MARKER.touch()
    child = os.posix_spawnp(command[0], list(command), os.environ)
    while True:
        try:
            ended, status = os.wait()
        except KeyboardInterrupt:
            continue  # the terminal sent it to the command too, which decides
        if ended == child:
            code = os.waitstatus_to_exitcode(status)
            sys.exit(code if code >= 0 else 128 - code)


if __name__ == "__main__":
    _run_as_init(sys.argv[1:])
