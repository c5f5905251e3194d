"""What a lab needs of the machine, checked before it starts."""

import os
import shutil

from control.lab.host import LabError, run

_PACKAGE_OF_PROGRAM = {
    "ethtool": "ethtool",
    "ip": "iproute2",
    "mount": "mount",
    "nsenter": "util-linux",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}


def require_root() -> None:
    if os.geteuid() != 0:
        raise LabError("the lab needs root, to make network namespaces: run this with sudo")


def require_namespaces() -> None:
    require_root()
    for program, package in _PACKAGE_OF_PROGRAM.items():
        if not shutil.which(program):
            raise LabError(f"the lab needs the `{program}` command: sudo apt-get install {package}")
    try:
        run("unshare", "--mount", "--net", "true")
    except LabError as error:
        raise LabError(f"cannot make namespaces here; a container must be privileged. {error}") from None
