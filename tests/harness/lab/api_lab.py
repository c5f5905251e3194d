"""A lab whose agents watch a real API server."""

import shutil
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path

from control.lab.cluster import Lab
from control.lab.objects import Manifest
from dataplane.addresses import with_port
from tests.harness.lab.kubernetes import ControlPlane

_SERVICE_ACCOUNT = Path("/run/secrets/kubernetes.io/serviceaccount")  # each sandbox has its own /run


class ApiLab(Lab):
    """A lab that runs etcd, the API server and the controller manager on the host `outside`."""

    control_plane: ControlPlane

    def __enter__(self) -> "ApiLab":
        super().__enter__()
        return self

    def apply(self, *manifests: Manifest) -> None:
        for manifest in manifests:
            if manifest["kind"] == "Node":
                _register_node(self.control_plane, manifest)
            else:
                self.control_plane.apply(manifest)

    def _open_store(self, stack: ExitStack) -> ControlPlane:
        directory = self.topology.directory / "control-plane"
        directory.mkdir()
        address = self.outside.address(self.families[0])
        self.control_plane = stack.enter_context(ControlPlane(directory, address, self.outside.namespace))
        return self.control_plane

    def _source_flag(self) -> str:
        return f"--kubeconfig={self.control_plane.kubeconfig}"


class InClusterApiLab(ApiLab):
    """A lab whose agents find their credentials where a pod does, and not in a kubeconfig."""

    def _open_store(self, stack: ExitStack) -> ControlPlane:
        plane = super()._open_store(stack)
        _SERVICE_ACCOUNT.mkdir(parents=True)
        stack.callback(shutil.rmtree, _SERVICE_ACCOUNT)
        (_SERVICE_ACCOUNT / "token").write_text(plane.token)
        shutil.copy(plane.certificate, _SERVICE_ACCOUNT / "ca.crt")
        return plane

    def _source_flag(self) -> str:
        plane = self.control_plane
        return f"--api-server=https://{with_port(ip_address(plane.address), plane.port)}"


def _register_node(control_plane: ControlPlane, node: Manifest) -> None:
    """Apply a Node, and put its status whole: server-side apply refuses two InternalIPs."""
    control_plane.apply({field: value for field, value in node.items() if field != "status"})
    stored = control_plane.get(node)
    del stored["metadata"]["resourceVersion"]  # a controller may write in between
    path = f"/api/v1/nodes/{node['metadata']['name']}/status"
    control_plane.request("PUT", path, {**stored, "status": node.get("status", {})})
