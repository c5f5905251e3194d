"""The cluster under test: a node of each backend, and the pods, Services and policies that always stay."""

from contextlib import ExitStack
from dataclasses import dataclass

from control.lab import objects
from control.lab.node import Node
from control.lab.pod import Pod
from control.lab.traffic import EchoServer
from tests.harness.lab.api_lab import ApiLab

PATIENCE = 120  # for whatever must happen, on however busy a machine
PORT, FORBIDDEN_PORT = 8080, 9090
MAX_FLOWS, AFFINITIES = 4096, 32

_STICKY = {"sessionAffinity": "ClientIP", "sessionAffinityConfig": {"clientIP": {"timeoutSeconds": 5}}}
_BACKENDS = ("ebpf", "netlink")
# Small enough to fill in a moment, and large enough for the churn.
_SMALL_MAPS = (
    f"--max-flows={MAX_FLOWS}",
    "--max-frontends=512",
    "--max-backends=1024",
    "--limit=links=16,pods=64,networks=64,tunnel_peers=16,unmasqueraded=64,source_ranges=64",
    "--limit=fragments=256,traffic=256,denials=64,dns_answers=64,dns_questions=256,dns_hits=256",
    "--limit=policy_entries=1024,edges=1024,learned=256",
    f"--limit=affinities={AFFINITIES},netlink_affinities={AFFINITIES}",
)


def cluster_ips(number):
    return {4: f"10.96.1.{number}", 6: f"fd00:10:96::1{number:03}"}


def service(name, number, ports, **spec):
    return objects.service(name, list(cluster_ips(number).values()), ports, **spec)


def slices(name, pods, ports=(PORT,)):
    return [
        objects.endpoint_slice(
            name, family, [objects.endpoint(pod.address(family), pod.node.name) for pod in pods], ports
        )
        for family in (4, 6)
    ]


def allowing(port, **labels):
    """A rule of ingress, for pods with these labels or else for anyone."""
    ports = [{"port": port, "protocol": protocol} for protocol in ("TCP", "UDP")]
    return {"ports": ports} | ({"from": [{"podSelector": {"matchLabels": labels}}]} if labels else {})


@dataclass
class Site:
    """A node and its pods. `server` admits only some ports, and `isolated` may send nothing."""

    node: Node
    backend: str
    client: Pod
    server: Pod
    isolated: Pod

    @property
    def pods(self):
        return self.client, self.server, self.isolated

    @property
    def service_ips(self):
        """The ClusterIPs of a Service that leads to `server`, as `node_port` does."""
        return cluster_ips(10 + self.node.number)

    @property
    def forbidden_ips(self):
        """The ClusterIPs of a Service that leads to the forbidden port of `server`."""
        return cluster_ips(20 + self.node.number)

    @property
    def node_port(self):
        return 30000 + self.node.number


class FaultCluster(ExitStack):
    """The cluster that the faults strike.

    The Service `shifting` always leads to some server, but the churn changes which. The Service of the site
    `sticky` has affinity.
    """

    shifting_ips = cluster_ips(30)

    def __init__(self, routing):
        super().__init__()
        self._lab = ApiLab(len(_BACKENDS), agent_args=[f"--routing={routing}"], agents=False)

    def build(self):
        self.lab = lab = self.enter_context(self._lab)
        for node, backend in zip(lab.nodes, _BACKENDS, strict=True):
            node.agent_args += [f"--backend={backend}", *_SMALL_MAPS]
        lab.start_agents(PATIENCE)
        self.enter_context(EchoServer(lab.outside, PORT))
        self.sites = [self._populate(*each) for each in zip(lab.nodes, _BACKENDS, strict=True)]
        self.sticky = self.sites[0]
        self.servers = [site.server for site in self.sites]
        lab.apply(
            service("shifting", 30, [PORT]),
            *slices("shifting", self.servers),
            objects.network_policy(
                "server", {"role": "server"}, ingress=[allowing(PORT), allowing(PORT + 1, role="client")]
            ),
            objects.network_policy("isolated", {"role": "isolated"}, policyTypes=["Egress"]),
        )
        return self

    def other(self, site):
        return self.sites[self.sites.index(site) - 1]

    def _populate(self, node, backend):
        roles = ("client", "server", "isolated")
        pods = [self.lab.add_pod(node, f"{role}-{backend}", labels={"role": role}) for role in roles]
        site = Site(node, backend, *pods)
        self.enter_context(EchoServer(site.server, PORT))
        ports = objects.tcp_and_udp(PORT, nodePort=site.node_port)
        affinity = _STICKY if node.number == 1 else {}
        self.lab.apply(
            service(f"open-{backend}", 10 + node.number, ports, type="NodePort", **affinity),
            *slices(f"open-{backend}", [site.server]),
            service(f"shut-{backend}", 20 + node.number, [FORBIDDEN_PORT]),
            *slices(f"shut-{backend}", [site.server], [FORBIDDEN_PORT]),
        )
        return site
