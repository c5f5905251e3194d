"""From ptp, host-local, routes and kube-proxy to the agent, a node at a time, as in docs/guide/migrate.md."""

import itertools
from contextlib import ExitStack
from functools import partial

import pytest

from control.lab import objects
from control.lab.pod import Pod
from control.lab.traffic import EchoServer, ask, eventually
from tests.harness.agents import PATIENCE, wait_until_healthy
from tests.harness.lab import incumbent, kube_proxy, kubernetes
from tests.harness.lab.api_lab import ApiLab
from tests.harness.prerequisites import require_incumbent
from tests.harness.steady import steady_traffic

pytestmark = pytest.mark.long

PORT = 8080


class Migration(ExitStack):
    """Each pod has a Service of its own, so that an answer through one is never in doubt."""

    def begin(self):
        self.lab = self.enter_context(ApiLab(nodes=2, agents=False))
        self.enter_context(EchoServer(self.lab.outside, PORT))
        self.proxies = self.enter_context(ExitStack())
        self._services, self._servers, self._numbers = {}, {}, itertools.count(100)
        for node in self.lab.nodes:
            incumbent.install_ptp(node)
            incumbent.route_and_masquerade(self.lab, node)
            self.proxies.enter_context(kube_proxy.KubeProxy(node, self.lab.control_plane.kubeconfig))

    def add_pod(self, node):
        number = next(self._numbers)
        pod = self.lab.add_pod(node, f"pod-{number}", labels={"number": str(number)})
        given = [address for each in self.lab.pods for address in each.addresses.values()]
        assert len(given) == len(set(given))
        self._servers[pod] = self.enter_context(ExitStack())
        self._servers[pod].enter_context(EchoServer(pod, PORT))
        ips = self._services[pod] = {4: f"10.96.0.{number}", 6: f"fd00:10:96::{number}"}
        self.lab.apply(objects.service(pod.name, list(ips.values()), [PORT]))
        for family in ips:
            endpoint = objects.endpoint(pod.address(family), node.name)
            self.lab.apply(objects.endpoint_slice(pod.name, family, [endpoint], [PORT]))
        return pod

    def remove_pod(self, pod):
        self._servers.pop(pod).close()
        self.lab.remove_pod(pod)

    def traffic(self, protocols=("tcp", "udp")):
        """Between all pods, directly and through Services, from the nodes, and out of the cluster."""
        pods, paths = self.lab.pods, []
        for family in self.lab.families:
            for client, server in itertools.product([*pods, *self.lab.nodes], pods):
                for address in (server.address(family), self._services[server][family]) * (client != server):
                    eventually(partial(is_answered, client, address, server), PATIENCE)
                    paths.append((client, address, PORT))
            paths += [(pod, self.lab.internet[family], PORT) for pod in pods]
        return steady_traffic(paths, protocols, dialled=protocols, pause=0.05)


def is_answered(client, address, server):
    """Between pods, the source is kept."""
    answer = ask(client, address, PORT, timeout=1)
    assert answer.server == server.name
    assert not isinstance(client, Pod) or answer.source in client.addresses.values()
    return True


def remove_kindnets_rules_and_routes(lab, node):
    for family in lab.families:
        rule = f"POSTROUTING -s {node.pod_cidr(family)} ! -d {kubernetes.POD_CIDRS[family]} -j MASQUERADE"
        node.run(kube_proxy.IPTABLES[family], "-t", "nat", "-D", *rule.split())
        node.ip(f"route del {peer.pod_cidr(family)} proto boot" for peer in lab.nodes if peer is not node)


@pytest.mark.parametrize("backend", ["ebpf", "netlink"])
def test_moved_and_unmoved_nodes_talk_throughout(in_sandbox, backend):
    require_incumbent()
    with Migration() as migration:
        migration.begin()
        lab = migration.lab
        old = {node: migration.add_pod(node) for node in lab.nodes}
        for node in lab.nodes:
            # While a link gets its clsact qdisc, the kernel drops what is sent on it.
            with migration.traffic(["tcp"] if backend == "ebpf" else ["tcp", "udp"]):
                node.start_agent(f"--backend={backend}", "--routing=direct")
                new = migration.add_pod(node)
                assert [pod["name"] for pod in node.dpctl_json("pods")] == [new.name]
            with migration.traffic():
                later = migration.add_pod(node)
            for pod in (old[node], new, later):  # the drain
                migration.remove_pod(pod)
            with migration.traffic():
                remove_kindnets_rules_and_routes(lab, node)
                migration.add_pod(node)

        with migration.traffic():
            migration.proxies.close()
            for node in lab.nodes:
                kube_proxy.remove_rules(node)
                wait_until_healthy(node)
