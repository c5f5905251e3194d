"""A running cluster with servers everywhere, and short ways to make Services in it."""

import itertools
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from control.dpctl.client import ask_agent
from control.lab import objects
from control.lab.cluster import Lab
from control.lab.traffic import EchoServer, eventually
from dataplane.addresses import parse_address

PORT = 8080  # every host and pod answers here, over TCP and UDP
SERVICE_PORT = 80

BACKENDS = ("ebpf", "netlink")
# A kernel sends each client one ICMP error a second, so a test's refusals would depend on the test before.
UNLIMITED_ICMP = {"ipv4/icmp_ratelimit": "0", "ipv6/icmp/ratelimit": "0"}


_numbers = itertools.count(1)


@dataclass
class PublishedService:
    """A Service that a test made. `ips`, `external_ips` and `balancer_ips` are by family."""

    name: str
    ips: dict
    external_ips: dict
    balancer_ips: dict
    node_port: int
    manifest: dict


class World(ExitStack):
    """A running lab with a few pods, and an echo server on every host.

    The pods `client` and `neighbour` run on n1, `remote` on n2, and `third` on n3 if there is one.
    `backends` and `node_args` are by node. The outside routes Service addresses to n1.
    """

    encrypted = False

    def __init__(self, backends, *agent_args, node_args=(), lab_type=Lab, **lab_options):
        super().__init__()
        self.backends = backends
        self._lab = lab_type(nodes=len(backends), agent_args=agent_args, agents=False, **lab_options)
        self._node_args = node_args
        self._published = []

    def __enter__(self):
        with ExitStack() as stack:
            self.lab = lab = stack.enter_context(self._lab)
            self.nodes, self.outside, self.internet = lab.nodes, lab.outside, lab.internet
            self.families = lab.families
            self.n1, self.n2 = lab.nodes[:2]
            for node, backend, args in itertools.zip_longest(lab.nodes, self.backends, self._node_args):
                node.agent_args += [f"--backend={backend}", *(args or ())]
            self.prepare()
            self.start()
            self.push(stack.pop_all())
        try:
            self._populate()
        except BaseException:
            self.close()
            raise
        return self

    def prepare(self):
        """Change the lab before the agents start. Subclasses override this."""

    def start(self):
        """Start the agents. A subclass whose nodes are networked by something else overrides this."""
        self.lab.start_agents()

    def _populate(self):
        for host in (*self.nodes, self.outside):
            self.enter_context(EchoServer(host, PORT))
        self.client, self.neighbour = self.pod(self.n1, "client"), self.pod(self.n1, "neighbour")
        self.remote = self.pod(self.n2, "remote")
        self.third = self.pod(self.nodes[2], "third") if len(self.nodes) > 2 else None
        served = {
            4: ("10.96.0.0/16", "198.51.100.0/24", "192.0.2.0/24"),
            6: ("fd00:10:96::/112", "2001:db8:e::/47"),
        }
        self.outside.ip(
            f"route add {network} via {self.n1.address(family)}"
            for family in self.families
            for network in served[family]
        )

    def pod(self, node, name=None, **options):
        pod = self.lab.add_pod(node, name or f"pod-{next(_numbers)}", **options)
        pod.server = self.enter_context(ExitStack())
        pod.server.enter_context(EchoServer(pod, PORT))
        return pod

    def remove_pod(self, pod):
        pod.server.close()
        self.lab.remove_pod(pod)

    def service(self, *endpoints, ports=None, target_ports=(PORT,), **spec):
        """A Service at every kind of address, in force on all nodes when this returns."""
        number = next(_numbers)
        high, low = divmod(number, 250)

        def by_family(ipv4, ipv6):
            return {family: {4: ipv4, 6: ipv6}[family] for family in self.families}

        ips = by_family(f"10.96.{high + 1}.{low + 1}", f"fd00:10:96::{number + 0x100:x}")
        external_ips = by_family(f"198.51.100.{low + 1}", f"2001:db8:e::{number:x}")
        balancer_ips = by_family(f"192.0.2.{low + 1}", f"2001:db8:f::{number:x}")
        node_port = 30000 + number % 2700
        manifest = objects.service(
            f"service-{number}",
            list(ips.values()),
            [{"nodePort": node_port, **port} for port in ports or objects.tcp_and_udp(SERVICE_PORT)],
            **{"type": "LoadBalancer", "externalIPs": list(external_ips.values()), **spec},
        )
        manifest["status"] = {"loadBalancer": {"ingress": [{"ip": ip} for ip in balancer_ips.values()]}}
        service = PublishedService(f"service-{number}", ips, external_ips, balancer_ips, node_port, manifest)
        self._publish(manifest, *self._slices(service, endpoints, target_ports))
        self.settle()
        return service

    def set_endpoints(self, service, *endpoints, target_ports=(PORT,)):
        self._publish(*self._slices(service, endpoints, target_ports))
        self.settle()

    def edit(self, service, **spec):
        service.manifest["spec"].update(spec)
        self._publish(service.manifest)
        self.settle()

    def withdraw_services(self):
        if self._published:
            self.lab.delete(*{(m["kind"], m["metadata"]["name"]): m for m in self._published}.values())
        self._published.clear()

    def settle(self):
        """Wait until every running agent has read all that was published, by publishing a marker after it."""
        family, port = self.families[0], next(_numbers)
        marker = {4: "10.96.0.99", 6: "fd00:10:96::99"}[family]
        self.lab.apply(
            objects.service("marker", [marker], [{"port": port}]),
            objects.endpoint_slice("marker", family, [self.internet[family]], [{"port": port}]),
        )
        wanted = [{"address": self.internet[family], "port": port}]
        for node in self.nodes:
            if node.agent.poll() is None:
                eventually(
                    lambda node=node: any(
                        s["port"] == port and s["backends"] == wanted for s in query(node, "services")
                    )
                )

    def _publish(self, *manifests):
        self._published += manifests
        self.lab.apply(*manifests)

    def _slices(self, service, endpoints, ports):
        return [
            objects.endpoint_slice(service.name, family, [_entry(item, family) for item in endpoints], ports)
            for family in self.families
        ]


@contextmanager
def shared_world(*arguments, world_type=World, **options):
    """Build a world for a `running_world` fixture, which the fixture `world` then lends to each test."""
    with world_type(*arguments, **options) as world:
        for host in (*world.nodes, world.outside, *world.lab.pods):
            host.set_sysctls(UNLIMITED_ICMP)
        yield world


def endpoint(host, hints=None, **conditions):
    """An endpoint with hints or conditions, for `World.service`, which takes a bare host as a ready one."""
    return host, hints, conditions


def _entry(item, family):
    host, hints, conditions = item if isinstance(item, tuple) else endpoint(item)
    node_name = host.node.name if hasattr(host, "node") else host.name if hasattr(host, "agent") else None
    entry = objects.endpoint(host.address(family), node_name, **conditions)
    return {**entry, "hints": hints} if hints else entry


def query(node, name):
    """What `dpctl NAME -o json` prints, without starting a process."""
    return ask_agent(node.state_dir, name)


def is_address_of(node, address):
    """Whether it is the node's own, or the one that it keeps in its pod CIDR."""
    family = parse_address(address).version
    return address in (node.address(family), node.pod_cidr(family).split("/")[0].removesuffix("0") + "1")
