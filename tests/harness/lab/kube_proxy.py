"""A real kube-proxy in iptables mode on a lab node."""

import subprocess
from pathlib import Path

from control.lab.host import LabError
from control.lab.node import Node
from tests.harness.lab import binaries
from tests.harness.lab.kubernetes import POD_CIDRS

IPTABLES = {4: "iptables", 6: "ip6tables"}

# Without these, kube-proxy would change settings of the whole machine.
_CONFINEMENT = (
    "--conntrack-max-per-core=0",
    "--conntrack-tcp-timeout-established=0",
    "--conntrack-tcp-timeout-close-wait=0",
    "--oom-score-adj=0",
)


class KubeProxy:
    """A kube-proxy that runs during its `with` block, and leaves its rules behind as a deleted pod does."""

    def __init__(self, node: Node, kubeconfig: Path, *extra_args: str) -> None:
        self._node = node
        self._log = node.directory / "kube-proxy.log"
        self._arguments = [
            "--proxy-mode=iptables",
            f"--kubeconfig={kubeconfig}",
            f"--hostname-override={node.name}",
            f"--cluster-cidr={','.join(POD_CIDRS.values())}",
            *_CONFINEMENT,
            *extra_args,
        ]

    def __enter__(self) -> "KubeProxy":
        with self._node.entered(), self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [_program(), *self._arguments], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    @property
    def pid(self) -> int:
        return self._process.pid

    def __exit__(self, *_: object) -> None:
        has_failed = self._process.poll() is not None
        self._process.kill()
        self._process.wait()
        if has_failed:
            raise LabError(f"kube-proxy on {self._node.name} exited. Its log:\n{self._log.read_text()}")


def remove_rules(node: Node) -> None:
    """Remove kube-proxy's rules, as an operator does after deleting it."""
    node.run(_program(), "--cleanup")


def _program() -> Path:
    if (program := binaries.find("kube-proxy")) is None:
        raise LabError("kube-proxy is not installed; `make test` and `make bench` install it")
    return program
