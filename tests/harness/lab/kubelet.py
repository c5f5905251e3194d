"""A lab node with a real kubelet and containerd, in namespaces and cgroups of its own."""

import base64
import json
import os
import re
import secrets
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from control.lab.host import Host, LabError, run
from control.lab.process import ProcessIdentity
from control.lab.topology import Topology
from control.lab.traffic import eventually
from tests.harness.lab import binaries
from tests.harness.lab.cgroups import Cgroups
from tests.harness.lab.coredns import CLUSTER_DNS
from tests.harness.lab.kubernetes import ControlPlane
from tests.harness.lab.workload_image import WORKLOAD_IMAGE

PROGRAMS = ("kubelet", "runc")

_BOOT_SECONDS = 120
_OLDEST_CONTAINERD = (2, 1)
_CONTAINERD = f"""version = 3
[plugins."io.containerd.cri.v1.images".pinned_images]
sandbox = "{WORKLOAD_IMAGE}"
[plugins."io.containerd.cri.v1.runtime"]
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.cri.v1.runtime".cni]
bin_dirs = ["/opt/cni/bin"]
[plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
privileged_without_host_devices = true
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "clusterDNS": [CLUSTER_DNS[4]],
    "clusterDomain": "cluster.local",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "enforceNodeAllocatable": ["none"],
    "evictionHard": dict.fromkeys(("nodefs.available", "nodefs.inodesFree", "imagefs.available"), "0%"),
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "nodeStatusUpdateFrequency": "2s",
    "oomScoreAdj": 0,
    "protectKernelDefaults": True,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/kubelet/volume-plugins",
}


def containerd_folder() -> Path | None:
    """Where containerd 2 is, with its shim and ctr. Version 1 never asks a CNI plugin for its STATUS."""
    for path in (binaries.TOOLS / "containerd-2/usr/bin", None):
        if program := shutil.which("containerd", path=path):
            version = re.search(r" v?(\d+)\.(\d+)\.", run(program, "--version", check=False))
            if version and (int(version[1]), int(version[2])) >= _OLDEST_CONTAINERD:
                return Path(program).parent
    return None


class KubeletNode(Host):
    """A node whose kubelet runs during its `with` block. It has no CNI, kube-proxy or BPF file system.

    With `external_cloud`, its Node has no address until a cloud controller gives it one.
    """

    def __init__(
        self,
        topology: Topology,
        number: int,
        control_plane: ControlPlane,
        images: Sequence[Path],
        *,
        external_cloud: bool = False,
    ) -> None:
        if (containerd := containerd_folder()) is None:
            raise LabError("containerd 2 is not installed; `make test-cluster` installs it")
        self._containerd, self._external_cloud = containerd, external_cloud
        name = f"n{number}"
        super().__init__(name, topology.namespace_for(name))
        topology.connect(self, number)
        self._directory = topology.directory / name
        self._control_plane, self._images = control_plane, images
        self._init = 0

    def __enter__(self) -> "KubeletNode":
        with ExitStack() as stack:
            cgroups = Cgroups(f"dataplane-lab-{self.name}-{secrets.token_hex(4)}")
            stack.callback(cgroups.remove)
            cgroups.create()
            self._write_configuration(cgroups)
            self._boot(stack, cgroups)
            for image in self._images:
                with image.open("rb") as archive:  # its folder may be one that the node has its own of
                    command = self._ctr("images", "import", "-")
                    subprocess.run(command, stdin=archive, stdout=subprocess.DEVNULL, check=True)
            self.path("/run/images-imported").touch()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def path(self, inside: str) -> Path:
        """A file as the node sees it."""
        return Path(f"/proc/{self._init}/root{inside}")

    def exec(self, *command: str) -> str:
        """Run a command in all of the node's namespaces."""
        return run(*self._inside(*command))

    def kill_container(self, container_id: str) -> None:
        """Kill a container as a crash would. The id is the one in its Pod's status."""
        run(*self._ctr("tasks", "kill", "--signal=KILL", container_id.removeprefix("containerd://")))

    def logs(self, lines: int = 25) -> str:
        """The ends of the logs of the node's daemons and containers."""
        folder = self._directory / "var/log"
        parts = []
        for log in (self._directory / "boot.log", *folder.glob("*.log"), *folder.glob("pods/*/*/*.log")):
            with suppress(FileNotFoundError):
                end = log.read_text(errors="replace").splitlines()[-lines:]
                parts += [
                    f"--- {self.name}: {log.relative_to(self._directory)}",
                    *(line[:400] for line in end),
                ]
        return "\n".join(parts)

    def _ctr(self, *arguments: str) -> list[str]:
        return self._inside(str(self._containerd / "ctr"), "--namespace=k8s.io", *arguments)

    def _inside(self, program: str, *arguments: str) -> list[str]:
        return [
            "nsenter",
            f"--target={self._init}",
            "--all",
            str(binaries.find(program) or program),
            *arguments,
        ]

    def _write_configuration(self, cgroups: Cgroups) -> None:
        kubeconfig = json.loads(self._control_plane.kubeconfig.read_text())
        authority = base64.b64encode(self._control_plane.certificate.read_bytes()).decode()
        kubeconfig["clusters"][0]["cluster"] = {
            "server": self._control_plane.url,
            "certificate-authority-data": authority,
        }
        files = {
            "cgroups": "".join(f"{' '.join(map(str, hierarchy))}\n" for hierarchy in cgroups.hierarchies),
            "etc/containerd/config.toml": _CONTAINERD,
            "etc/kubernetes/kubelet.conf": json.dumps(kubeconfig),
            "etc/kubernetes/kubelet.json": json.dumps(_KUBELET),
        }
        for name, text in files.items():
            (self._directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self._directory / name).write_text(text)

    def _boot(self, stack: ExitStack, cgroups: Cgroups) -> None:
        join = 'for folder; do shift; [ "$folder" != -- ] || exec "$@"; echo $$ >"$folder/cgroup.procs"; done'
        unshare = ["unshare", "--pid", "--uts", "--ipc", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
        boot = [Path(__file__).with_name("boot-node"), self._directory, self.name]
        command = ["sh", "-ec", join, "sh", *cgroups.folders, "--", *unshare, "sh", *boot]
        node_ip = f"--node-ip={','.join(self.addresses.values())}"
        path = os.pathsep.join([str(self._containerd), os.environ["PATH"], str(binaries.TOOLS / "bin")])
        with self.entered(), (self._directory / "boot.log").open("wb") as log:
            outer = subprocess.Popen(
                [*map(str, command), "--cloud-provider=external" if self._external_cloud else node_ip],
                env={"PATH": path},
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        stack.callback(outer.wait)
        stack.callback(outer.kill)
        socket = self._directory / "run/containerd/containerd.sock"
        with suppress(AssertionError):
            eventually(lambda: socket.exists() or outer.poll() is not None, _BOOT_SECONDS)
        if not socket.exists():
            raise LabError(f"{self.name} did not boot:\n{self.logs()}")
        self._init = int(run("pgrep", f"--parent={outer.pid}"))
        stack.callback(ProcessIdentity.of(self._init).kill)
