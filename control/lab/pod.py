"""A lab pod, networked through its node's CNI configuration as a container runtime would."""

import json
import os
import secrets
import subprocess
import uuid
from collections.abc import Mapping
from ipaddress import ip_interface
from pathlib import Path
from typing import Any

from control.lab import objects
from control.lab.host import Host, LabError
from control.lab.node import Node

Json = dict[str, Any]


class Pod(Host):
    """A host that plays a pod on `node`.

    `capabilities` holds the runtime's arguments by CNI capability, such as `portMappings`.
    """

    def __init__(
        self,
        name: str,
        namespace: Path,
        node: Node,
        kubernetes_namespace: str,
        labels: Mapping[str, str],
        capabilities: Json | None = None,
        controller: str | None = None,
    ) -> None:
        super().__init__(name, namespace)
        self.node = node
        self.kubernetes_namespace = kubernetes_namespace
        self.labels = dict(labels)
        self.capabilities = capabilities or {}
        self.controller = controller
        self.container_id = secrets.token_hex(32)
        self.uid = str(uuid.uuid4())
        self.cni_result: Json | None = None

    def manifest(self) -> objects.Manifest:
        addresses = list(self.addresses.values())
        return objects.pod(
            self.name,
            self.node.name,
            addresses,
            self.kubernetes_namespace,
            self.labels,
            controller=self.controller,
        )

    def cni_add(self) -> None:
        result: Json = {}
        for plugin in _plugin_configs(self.node):
            result = self.cni_result = json.loads(self._call("ADD", plugin))
        assigned = [ip_interface(entry["address"]) for entry in result["ips"]]
        self.addresses = {interface.version: str(interface.ip) for interface in assigned}

    def cni_del(self) -> None:
        for plugin in reversed(_plugin_configs(self.node)):
            self._call("DEL", plugin)
        self.cni_result = None

    def _call(self, command: str, plugin: Json) -> str:
        config = {**plugin, "prevResult": self.cni_result} if self.cni_result else plugin
        declared = plugin.get("capabilities", {})
        if arguments := {name: value for name, value in self.capabilities.items() if declared.get(name)}:
            config = {**config, "runtimeConfig": arguments}
        with self.node.entered():
            done = subprocess.run(
                [self.node.cni_bin_dir / plugin["type"]],
                input=json.dumps(config),
                env=self._environment(command),
                capture_output=True,
                text=True,
                check=False,
            )
        if done.returncode != 0:
            raise LabError(f"CNI {command} of {self.name} failed: {done.stdout}{done.stderr}")
        return done.stdout

    def _environment(self, command: str) -> dict[str, str]:
        return {
            "PATH": os.environ.get("PATH", os.defpath),
            "CNI_COMMAND": command,
            "CNI_CONTAINERID": self.container_id,
            "CNI_NETNS": str(self.namespace),
            "CNI_IFNAME": "eth0",
            "CNI_PATH": str(self.node.cni_bin_dir),
            "CNI_ARGS": (
                f"IgnoreUnknown=1;K8S_POD_NAMESPACE={self.kubernetes_namespace};K8S_POD_NAME={self.name};"
                f"K8S_POD_INFRA_CONTAINER_ID={self.container_id};K8S_POD_UID={self.uid}"
            ),
        }


def _plugin_configs(node: Node) -> list[Json]:
    """What each plugin is told. A runtime uses the first conflist by name."""
    path = min(node.cni_conf_dir.glob("*.conflist"), default=None)
    if path is None:
        raise LabError(f"{node.name} has no CNI configuration yet: start its agent first")
    conflist = json.loads(path.read_text())
    shared = {"name": conflist["name"], "cniVersion": conflist["cniVersion"]}
    return [{**plugin, **shared} for plugin in conflist["plugins"]]
