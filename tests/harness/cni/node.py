"""A node in its own namespace, with the agent's CNI half and the real shim."""

import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_network
from pathlib import Path

from control.lab.traffic import eventually
from dataplane.cni.install import install_plugin
from dataplane.cni.pods import Pods
from dataplane.cni.server import CniServer
from dataplane.kernel import netns
from dataplane.limits import Limits
from tests.harness.checkout import CHECKOUT
from tests.harness.prerequisites import REFERENCE_PLUGINS

V4, V6 = "10.244.1.0/24", "fd00:10:244:1::/64"

# As containerd writes it.
RUNTIME_CONFIG = {
    "portMappings": [
        {"HostPort": 8000, "ContainerPort": 80, "Protocol": "tcp", "HostIP": ""},
        {"HostPort": 53, "ContainerPort": 5353, "Protocol": "udp", "HostIP": "127.0.0.1"},
    ],
    "bandwidth": {
        "IngressRate": 8_000_000,
        "IngressBurst": 2**32 - 1,
        "EgressRate": 800_000,
        "EgressBurst": 2**32 - 1,
    },
    "dns": {"Servers": ["10.96.0.10"]},
}

_serial = itertools.count()


class NetworkNamespace:
    """A named network namespace, in which commands can be run."""

    def __init__(self):
        self.name = f"cni-test-{next(_serial)}"
        self.path = Path("/run/netns") / self.name
        subprocess.run(["ip", "netns", "add", self.name], check=True)

    def remove(self):
        if self.path.exists():
            subprocess.run(["ip", "netns", "del", self.name], check=True)

    def start(self, *command, **options):
        with netns.entered(self.path):
            return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, **options)

    def run(self, *command, **options):
        with netns.entered(self.path):
            return subprocess.run(command, text=True, capture_output=True, timeout=60, **options)

    def ip(self, arguments):
        done = self.run("ip", "-json", *arguments.split())
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout or "[]")

    def sysctl(self, name, value=None):
        with netns.entered(self.path):
            path = Path("/proc/sys/net", name)
            return path.read_text().strip() if value is None else path.write_text(value)

    def links(self):
        return {link["ifname"] for link in self.ip("link")} - {"lo"}

    def reaches(self, address, *options):
        return self.run("ping", "-c1", "-W10", *options, str(address)).returncode == 0


class RecordingProgrammer:
    """Stands in for the backend: it only remembers its pods, and calls the hooks that a test sets."""

    def __init__(self):
        self.ports = {}
        self.on_add = self.on_remove = lambda port: None

    def add_pod(self, pod):
        self.ports[pod.link.ifindex] = pod.link
        self.on_add(pod.link)

    def remove_pod(self, pod):
        self.on_remove(pod.link)
        self.ports.pop(pod.link.ifindex, None)


class PluginOutput:
    """What a CNI plugin printed."""

    def __init__(self, process):
        output, _ = process.communicate(timeout=60)
        self.body = json.loads(output or "{}")
        self.code, self.message = self.body.get("code", 0), self.body.get("msg", "")
        assert (process.returncode == 0) == (self.code == 0), (process.returncode, output)

    @property
    def addresses(self):
        assert self.code == 0, self.message
        return [entry["address"].partition("/")[0] for entry in self.body["ips"]]


class CniNode(NetworkNamespace):
    """A node that runs the agent's CNI server in this process, without the rest of the agent."""

    def __init__(self, folder):
        super().__init__()
        self.ip("link set lo up")
        self.folder, self.state_dir, self.bin_dir = folder, folder / "state", folder / "bin"
        self.backend = RecordingProgrammer()
        self.pods = self.server = None
        self._namespaces = []
        self._inside = netns.entered(self.path)
        self._thread = ThreadPoolExecutor(1)
        self.call(self._inside.__enter__)
        install_plugin(self.bin_dir)

    def call(self, function, *arguments):
        """Run on the one thread that writes to the kernel."""
        return self._thread.submit(function, *arguments).result()

    def start_agent(self, *cidrs, mtu=1500):
        self.pods = Pods(self.state_dir, Limits(), self.backend)
        self.call(self.pods.adopt)
        if cidrs:
            self.configure(*cidrs, mtu=mtu)
        self.server = CniServer(
            self.state_dir, Limits(), lambda request: self.call(self.pods.handle, request)
        )
        self.server.start()

    def configure(self, *cidrs, mtu=1500):
        self.call(self.pods.configure, tuple(map(ip_network, cidrs)), mtu)

    def stop_agent(self):
        if self.server:
            self.server.stop()
        if self.pods:
            self.call(self.pods.close)
        self.pods = self.server = None

    def restart_agent(self, *cidrs, **settings):
        self.stop_agent()
        self.backend = RecordingProgrammer()
        self.start_agent(*cidrs, **settings)

    def new_pod(self):
        self._namespaces.append(NetworkNamespace())
        return self._namespaces[-1]

    def lose(self, pod):
        """Remove the pod's namespace without a DEL, and wait until the kernel has taken its veth away."""
        before = len(self.links())
        pod.remove()
        eventually(lambda: len(self.links()) < before, 30)

    def begin(self, command, pod=None, *, plugin="dataplane", config=None, **variables):
        """Start a plugin as a runtime would."""
        environment = {"CNI_COMMAND": command, "CNI_PATH": str(REFERENCE_PLUGINS), "PATH": os.environ["PATH"]}
        if pod:
            environment |= {"CNI_CONTAINERID": pod.name, "CNI_NETNS": str(pod.path), "CNI_IFNAME": "eth0"}
        if not isinstance(config, str):
            base = {"cniVersion": "1.1.0", "name": "dataplane", "stateDir": str(self.state_dir)}
            config = json.dumps(base | (config or {}))
        with tempfile.TemporaryFile("w+") as file:
            file.write(config)
            file.seek(0)
            return self.start(self.bin_dir / plugin, stdin=file, env=environment | variables)

    def cni(self, command, pod=None, **options):
        return PluginOutput(self.begin(command, pod, **options))

    def add_pod(self, **options):
        pod = self.new_pod()
        pod.addresses = self.cni("ADD", pod, **options).addresses
        return pod

    def recorded(self):
        """The containers in the state file."""
        state = json.loads((self.state_dir / "ipam.json").read_text())
        return [attachment["containerId"] for attachment in state["attachments"]]

    def close(self):
        self.stop_agent()
        self.call(self._inside.__exit__, None, None, None)
        self._thread.shutdown()
        for namespace in (*self._namespaces, self):
            namespace.remove()


def kill_agent_during_add(node, pod, step):
    """Begin an ADD whose agent is killed after `step`. Return the shim, which is still waiting."""
    command = [sys.executable, "-m", "tests.harness.cni.crashing_agent", node.state_dir, step]
    with node.start(*command, cwd=CHECKOUT) as agent:
        shim = node.begin("ADD", pod)
        assert agent.wait(60) == -signal.SIGKILL
    return shim


def lose_state(node, *, aliases=False):
    """Stop the agent and delete ipam.json. With `aliases`, clear those too: the last release set none."""
    node.stop_agent()
    (node.state_dir / "ipam.json").unlink()
    for link in node.links() if aliases else ():
        assert node.run("ip", "link", "set", link, "alias", "").returncode == 0
