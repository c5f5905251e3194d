"""A lab node, and the agent that runs on it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from signal import SIGTERM
from typing import Any

from control.lab import objects
from control.lab.host import Host, LabError, run
from control.lab.topology import UPLINK, Topology

READY_TIMEOUT = 120.0  # for a compile on a busy machine

_POD_CIDRS = {4: "10.244.{}.0/24", 6: "fd00:10:244:{}::/64"}
METRICS_ADDRESS = ("127.0.0.1", 19249)
_STOP_TIMEOUT = 30.0


class Node(Host):
    """A host that plays a Kubernetes node, with its own folders and BPF file system.

    `agent_args` are given to every agent that starts here, and may be changed in between.
    """

    def __init__(self, topology: Topology, number: int, *, far: bool = False) -> None:
        name = f"n{number}"
        super().__init__(name, topology.namespace_for(name))
        self.gateways = topology.connect(self, number, far=far)
        self.uplink = UPLINK  # the link that has `addresses`
        self.beside: Host | None = None  # on its second NIC, if it has one
        self.number = number
        self.provider_id: str | None = None
        self.directory = topology.directory / name
        self.state_dir = self.directory / "state"
        self.cni_conf_dir = self.directory / "net.d"
        self.cni_bin_dir = self.directory / "bin"
        self.bpffs_dir = self.directory / "bpf" / "dataplane"
        for folder in (self.cni_conf_dir, self.cni_bin_dir, self.bpffs_dir.parent):
            folder.mkdir(parents=True)
        run("mount", "-t", "bpf", "bpf", self.bpffs_dir.parent)
        self.agent_args: list[str] = []
        self.agent: subprocess.Popen[bytes] | None = None
        self._log = self.directory / "agent.log"
        self._log.touch()

    def pod_cidr(self, family: int) -> str:
        return _POD_CIDRS[family].format(self.number)

    def manifest(self) -> objects.Manifest:
        pod_cidrs = [self.pod_cidr(family) for family in self.addresses]
        manifest = objects.node(self.name, list(self.addresses.values()), pod_cidrs)
        if self.provider_id:
            manifest["spec"]["providerID"] = self.provider_id
        return manifest

    def folder_flags(self) -> list[str]:
        return [
            f"--state-dir={self.state_dir}",
            f"--bpffs-dir={self.bpffs_dir}",
            f"--cni-conf-dir={self.cni_conf_dir}",
            f"--cni-bin-dir={self.cni_bin_dir}",
        ]

    def start_agent(
        self,
        *extra_args: str,
        wait: bool = True,
        env: Mapping[str, str] | None = None,
        wrapper: Sequence[str] = (),
    ) -> None:
        """Start an agent, and by default wait until it is ready.

        `env` adds to this process's environment. `wrapper` is a command that execs the agent.
        """
        if self.agent and self.agent.poll() is None:
            raise LabError(f"an agent already runs on {self.name}")
        command = [
            *(*wrapper, sys.executable, "-m", "control.agent.main"),
            f"--node-name={self.name}",
            *self.folder_flags(),
            *self.agent_args,
            *extra_args,
        ]
        with self.entered(), self._log.open("ab") as log:
            self.agent = subprocess.Popen(
                command,
                env={**os.environ, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for whoever runs the lab
            )
        if wait:
            self.wait_until_ready()

    def is_ready(self) -> bool:
        try:
            with self.entered(), closing(HTTPConnection(*METRICS_ADDRESS, timeout=5)) as connection:
                connection.request("GET", "/readyz")
                return connection.getresponse().status == HTTPStatus.OK
        except (OSError, HTTPException):
            return False

    def wait_until_ready(self, timeout: float = READY_TIMEOUT) -> None:
        agent = self._started_agent()
        started = time.monotonic()
        while not self.is_ready():
            if agent.poll() is not None:
                raise self._agent_error(f"exited with {agent.returncode}")
            if (waited := time.monotonic() - started) > timeout:
                raise self._agent_error(f"is not ready after {timeout:g} s")
            time.sleep(0.05 + waited / 20)  # on a slow machine, asking takes time from the agent

    def stop_agent(self, signal: int = SIGTERM) -> int:
        """Stop the agent and return its exit code, which is negative if the signal killed it."""
        agent = self._started_agent()
        agent.send_signal(signal)
        try:
            return agent.wait(_STOP_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise self._agent_error(f"still runs {_STOP_TIMEOUT:g} s after signal {signal}") from None

    def agent_log(self) -> str:
        """What every agent on this node has written so far."""
        return self._log.read_text(errors="replace")

    def dpctl(self, *args: str) -> subprocess.CompletedProcess[str]:
        command = [sys.executable, "-m", "control.dpctl.main", f"--state-dir={self.state_dir}", *args]
        with self.entered():
            return subprocess.run(command, capture_output=True, text=True, check=False)

    def dpctl_json(self, *args: str) -> Any:
        """Run dpctl and decode its JSON, even if it found a problem and so exited with 1."""
        done = self.dpctl(*args, "-o", "json")
        try:
            return json.loads(done.stdout)
        except json.JSONDecodeError:
            raise LabError(f"dpctl {' '.join(args)} gave no JSON: {done.stdout}{done.stderr}") from None

    def _started_agent(self) -> subprocess.Popen[bytes]:
        if self.agent is None:
            raise LabError(f"no agent was started on {self.name}")
        return self.agent

    def _agent_error(self, what: str) -> LabError:
        return LabError(f"the agent on {self.name} {what}. Its log:\n{self.agent_log()}")
