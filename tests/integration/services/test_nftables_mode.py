"""Beside a real kube-proxy in its nftables mode."""

from functools import partial

import pytest

from control.lab import example
from control.lab.traffic import EchoServer, ask, eventually
from tests.harness.lab.api_lab import ApiLab
from tests.harness.lab.kube_proxy import KubeProxy, remove_rules
from tests.harness.prerequisites import require_kubernetes
from tests.harness.world import query

pytestmark = pytest.mark.long


def has_rules_for(node, address):
    table = "ip6" if ":" in address else "ip", "kube-proxy"
    return address in node.run("nft", "list", "set", *table, "cluster-ips", check=False)


def is_reported(node):
    return any("kube-proxy's nftables rules" in line for line in query(node, "status")["problems"])


def check_that_all_reach_the_service(*clients):
    for client in clients:
        for address in example.CLUSTER_IPS.values():
            assert eventually(partial(ask, client, address, example.SERVICE_PORT), 30).server == "web-1"


def test_nodes_and_pods_reach_cluster_ips_at_each_step(in_sandbox):
    require_kubernetes("kube-proxy")
    with ApiLab(nodes=2, agents=False) as lab:
        ebpf, netlink = lab.nodes
        ebpf.agent_args.append("--backend=ebpf")
        netlink.agent_args.append("--backend=netlink")
        lab.start_agents()
        client, (server,) = example.deploy(lab)
        arguments = (
            lab.control_plane.kubeconfig,
            "--proxy-mode=nftables",
            "--healthz-bind-address=127.0.0.1:10299",
        )
        with EchoServer(server, example.SERVER_PORT):
            with KubeProxy(ebpf, *arguments), KubeProxy(netlink, *arguments):
                for node in lab.nodes:
                    for address in example.CLUSTER_IPS.values():
                        eventually(partial(has_rules_for, node, address), 60)
                eventually(lambda: is_reported(ebpf), 30)
                check_that_all_reach_the_service(client, ebpf, netlink)
            check_that_all_reach_the_service(client, ebpf, netlink)
            remove_rules(ebpf)
            eventually(lambda: not is_reported(ebpf), 30)
            check_that_all_reach_the_service(client, ebpf)
