"""A network namespace that plays a machine or a pod."""

import socket as sockets
import subprocess
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from dataplane.addresses import SOCKET_FAMILY
from dataplane.errors import DataplaneError
from dataplane.kernel import netns, sysctl

# A new namespace copies these from the machine, whose settings must not decide a test.
_KERNEL_DEFAULTS = {
    "ipv4/ip_forward": "0",
    "ipv4/conf/all/rp_filter": "0",
    "ipv4/conf/default/rp_filter": "0",
    "ipv6/conf/all/forwarding": "0",
}


class LabError(DataplaneError):
    """The lab could not do what was asked."""


def run(*command: str | Path, check: bool = True, stdin: str = "") -> str:
    """Run a command and return its output. A failure raises LabError with what the command said."""
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
    if check and done.returncode != 0:
        said = (done.stderr or done.stdout).strip()
        raise LabError(f"`{' '.join(map(str, command))}` exited with {done.returncode}: {said}")
    return done.stdout


class Host:
    """A new network namespace, kept alive by a mount at the path `namespace`."""

    def __init__(self, name: str, namespace: Path) -> None:
        self.name = name
        self.namespace = namespace
        self.addresses: dict[int, str] = {}
        namespace.parent.mkdir(parents=True, exist_ok=True)
        namespace.touch(exist_ok=False)
        run("unshare", f"--net={namespace}", "ip", "link", "set", "lo", "up")
        self.set_sysctls(_KERNEL_DEFAULTS)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def address(self, family: int) -> str:
        if family not in self.addresses:
            raise LabError(f"{self.name} has no IPv{family} address")
        return self.addresses[family]

    def entered(self) -> AbstractContextManager[None]:
        return netns.entered(self.namespace)

    def run(self, *command: str | Path, check: bool = True, stdin: str = "") -> str:
        with self.entered():
            return run(*command, check=check, stdin=stdin)

    def ip(self, commands: Iterable[str]) -> None:
        """Run several `ip` commands in one process."""
        self.run("ip", "-batch", "-", stdin="".join(f"{command}\n" for command in commands))

    def set_sysctls(self, values: Mapping[str, str]) -> None:
        with self.entered():
            for name, value in values.items():
                sysctl.ensure(name, value)

    def socket(self, family: int, type: int, proto: int = 0) -> sockets.socket:
        """Open a socket in this namespace. `family` is 4, 6 or an AF_ constant."""
        with self.entered():
            return sockets.socket(SOCKET_FAMILY.get(family, family), type, proto)

    def destroy(self) -> None:
        """Let go of the namespace. It ends with its last socket and process."""
        run("umount", "--lazy", self.namespace)
        self.namespace.unlink()
