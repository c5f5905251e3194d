"""What the agent replaces, shaped as in kind: kube-proxy, the ptp plugin, routes and masquerade."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.node import Node
from dataplane.addresses import DEFAULT_ROUTE
from tests.harness.lab.api_lab import ApiLab
from tests.harness.lab.kube_proxy import IPTABLES, KubeProxy
from tests.harness.lab.kubernetes import POD_CIDRS

_PLUGIN_FOLDERS = "/usr/lib/cni:/usr/libexec/cni:/opt/cni/bin"
_TUNNEL = "vxlan0"
_TUNNELLED_MTU = 1450

PROXY_MODES = ("iptables", "nftables")


@contextmanager
def cluster(nodes: int = 2, mode: str = "iptables", *, tunnels: bool = False) -> Iterator[Lab]:
    with ApiLab(nodes, agents=False) as lab, ExitStack() as proxies:
        for node in lab.nodes:
            install_ptp(node, _TUNNELLED_MTU if tunnels else 1500)
            route_and_masquerade(lab, node, tunnels=tunnels)
            proxies.enter_context(KubeProxy(node, lab.control_plane.kubeconfig, f"--proxy-mode={mode}"))
        yield lab


def install_ptp(node: Node, mtu: int = 1500) -> None:
    for plugin in ("ptp", "host-local"):
        program = shutil.which(plugin, path=_PLUGIN_FOLDERS)
        if program is None:
            raise LabError(f"the CNI plugin {plugin} is not installed; `make bench` installs it")
        (node.cni_bin_dir / plugin).symlink_to(program)
    ipam = {
        "type": "host-local",
        "dataDir": str(node.directory / "host-local"),
        "ranges": [[{"subnet": node.pod_cidr(family)}] for family in node.addresses],
        "routes": [{"dst": DEFAULT_ROUTE[family]} for family in node.addresses],
    }
    conflist = {"cniVersion": "0.4.0", "name": "ptp", "plugins": [{"type": "ptp", "mtu": mtu, "ipam": ipam}]}
    (node.cni_conf_dir / "10-ptp.conflist").write_text(json.dumps(conflist))


def route_and_masquerade(lab: Lab, node: Node, *, tunnels: bool = False) -> None:
    node.set_sysctls({"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1"})
    peers = [peer for peer in lab.nodes if peer is not node]
    (_route_through_vxlan if tunnels else _route_directly)(node, peers)
    for family in lab.families:
        rule = f"-t nat -A POSTROUTING -s {node.pod_cidr(family)} ! -d {POD_CIDRS[family]} -j MASQUERADE"
        node.run(IPTABLES[family], *rule.split())


def _route_directly(node: Node, peers: list[Node]) -> None:
    for family in node.addresses:
        node.ip(f"route add {peer.pod_cidr(family)} via {peer.address(family)}" for peer in peers)


def _route_through_vxlan(node: Node, peers: list[Node]) -> None:
    """Tunnel as flannel does, with a route, a fixed neighbour and a forwarding entry for each peer.

    It cannot replace direct routes: older kernels refuse an IPv6 gateway that is routed to another link.
    """
    node.ip(
        [
            f"link add {_TUNNEL} address {_tunnel_mac(node)} mtu {_TUNNELLED_MTU} up"
            f" type vxlan id 1 dstport 8472 local {node.address(4)} nolearning udpcsum"
        ]
    )
    for peer in peers:
        node.run("bridge", "fdb", "add", _tunnel_mac(peer), "dev", _TUNNEL, "dst", peer.address(4))
        for family in node.addresses:
            network = peer.pod_cidr(family)
            gateway = network.partition("/")[0]
            node.ip(
                [
                    f"neighbour add {gateway} lladdr {_tunnel_mac(peer)} dev {_TUNNEL} nud permanent",
                    f"route add {network} via {gateway} dev {_TUNNEL} onlink",
                ]
            )
    # Strict reverse-path checks refuse all that arrives on a link without an address.
    node.ip([f"address add {node.pod_cidr(4).partition('/')[0]}/32 dev {_TUNNEL}"])


def _tunnel_mac(node: Node) -> str:
    return f"02:00:00:00:77:{node.number:02x}"
