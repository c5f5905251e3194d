"""Two real kubelets under a real control plane, driven through kubectl as an operator would."""

import json
import time
from contextlib import ExitStack, closing

from control.lab.host import Host, LabError
from control.lab.topology import Topology
from dataplane.errors import DataplaneError
from tests.harness.checkout import CHECKOUT
from tests.harness.lab import binaries
from tests.harness.lab.kubelet import KubeletNode
from tests.harness.lab.kubernetes import ControlPlane
from tests.harness.lab.workload_image import write_workload_image

DIST = CHECKOUT / "dist"
IMAGE_ARCHIVE = DIST / "dataplane-agent.tar"
PATIENCE = 240


def until(check, what):
    """Wait for a condition, asking seldom, since the cluster needs the processors."""
    deadline, found = time.monotonic() + PATIENCE, None
    while time.monotonic() < deadline:
        try:
            if found := check():
                return found
        except (AssertionError, DataplaneError, OSError) as error:
            found = error
        time.sleep(0.5)
    raise AssertionError(f"waited {PATIENCE} s for {what}; the last answer was {found!r}")


def conditions_of(item):
    return {each["type"]: each["status"] for each in item["status"].get("conditions", ())}


def is_ready(item):
    return conditions_of(item).get("Ready") == "True" and "deletionTimestamp" not in item["metadata"]


def name_of(item):
    return item["metadata"]["name"]


class PodNetwork(Host):
    """The network namespace that containerd made for a pod."""

    def __init__(self, node, pod):
        self.name = name_of(pod)
        self.addresses = {6 if ":" in each["ip"] else 4: each["ip"] for each in pod["status"]["podIPs"]}
        for self.namespace in node.path("/run/netns").iterdir():
            if f" {self.address(4)}/" in self.run("ip", "-o", "address"):
                return
        raise LabError(f"no namespace on {node.name} has the address of {self.name}")


class KubeletCluster(ExitStack):
    """A control plane and two kubelets, which start with no CNI and no kube-proxy."""

    def start(self):
        topology = self.enter_context(closing(Topology()))
        self.outside, self.internet, self._directory = topology.outside, topology.internet, topology.directory
        self.control_plane = self.enter_context(
            ControlPlane(
                self._directory / "control-plane",
                self.outside.address(4),
                self.outside.namespace,
                kubelets=True,
            )
        )
        write_workload_image(workload := self._directory / "workload.tar")
        images = [workload, IMAGE_ARCHIVE]
        self.nodes = [
            self.enter_context(KubeletNode(topology, 1, self.control_plane, images)),
            self.enter_context(KubeletNode(topology, 2, self.control_plane, images, external_cloud=True)),
        ]

    def kubectl(self, *arguments, **options):
        access = [f"--kubeconfig={self.control_plane.kubeconfig}", f"--cache-dir={self._directory / 'cache'}"]
        command = ["timeout", str(PATIENCE), binaries.require("kubectl"), *access, *arguments]
        return self.outside.run(*command, **options)

    def kubeconfig_for(self, account):
        """A kubeconfig for a new ServiceAccount in `default`, which has no rights."""
        self.kubectl("create", "serviceaccount", account, "--namespace=default")
        config = json.loads(self.control_plane.kubeconfig.read_text())
        config["users"][0]["user"]["token"] = self.kubectl(
            "create", "token", account, "--namespace=default"
        ).strip()
        (path := self._directory / f"{account}.kubeconfig").write_text(json.dumps(config))
        return path

    def get(self, path):
        return self.control_plane.request("GET", path)

    def get_node(self, node):
        return self.get(f"/api/v1/nodes/{node.name}")

    def taints(self, node):
        return {taint["key"] for taint in self.get_node(node)["spec"].get("taints", ())}

    def patch_status(self, node, **status):
        patch = json.dumps({"status": status})
        self.kubectl("patch", "node", node.name, "--subresource=status", f"--patch={patch}")

    def get_pod(self, pod):
        return self.get(f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{name_of(pod)}")

    def pods(self, selector, node=None):
        on_node = f"&fieldSelector=spec.nodeName={node.name}" if node else ""
        return self.get(f"/api/v1/pods?labelSelector={selector}{on_node}")["items"]

    def ready_pods(self, selector, count):
        """Waits until there are just so many, all ready. They come in the order of their nodes."""

        def check():
            pods = self.pods(selector)
            assert [is_ready(pod) for pod in pods] == [True] * count
            return sorted(pods, key=lambda pod: pod["spec"]["nodeName"])

        return until(check, f"{count} ready pods of {selector}")

    def node_of(self, pod):
        return next(node for node in self.nodes if node.name == pod["spec"]["nodeName"])

    def network_of(self, pod):
        return PodNetwork(self.node_of(pod), pod)

    def exec(self, pod, *command, **options):
        return self.kubectl(
            "exec", "-n", pod["metadata"]["namespace"], name_of(pod), "--", *command, **options
        )

    def log(self, pod):
        return self.kubectl("logs", "-n", pod["metadata"]["namespace"], name_of(pod))

    def dpctl(self, pod, *command):
        return json.loads(self.exec(pod, "dpctl", *command, "-o", "json"))

    def report(self):
        listings = [
            self.kubectl("get", *what, "--all-namespaces", "--request-timeout=20s", check=False)
            for what in (
                ("nodes,pods,daemonsets", "--output=wide"),
                ("events", "--field-selector=type=Warning"),
            )
        ]
        return "\n".join([*listings, *(node.logs() for node in self.nodes)])
