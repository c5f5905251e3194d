"""What the agent replaces, shaped as in kind: kube-proxy, the ptp plugin, routes and masquerade."""

import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from control.lab.cluster import Lab
from control.lab.host import LabError
from control.lab.kube_proxy import IPTABLES, KubeProxy
from control.lab.kubernetes import POD_CIDRS
from control.lab.node import Node

_PLUGIN_FOLDERS = "/usr/lib/cni:/usr/libexec/cni:/opt/cni/bin"
_EVERYWHERE = {4: "0.0.0.0/0", 6: "::/0"}


@contextmanager
def cluster(nodes: int = 2) -> Iterator[Lab]:
    with Lab(nodes, source="api", agents=False) as lab, ExitStack() as proxies:
        for node in lab.nodes:
            install_ptp(node)
            route_and_masquerade(lab, node)
            proxies.enter_context(KubeProxy(node, lab.control_plane.kubeconfig))
        yield lab


def install_ptp(node: Node) -> None:
    for plugin in ("ptp", "host-local"):
        program = shutil.which(plugin, path=_PLUGIN_FOLDERS)
        if program is None:
            raise LabError(f"the CNI plugin {plugin} is not installed; `make bench` installs it")
        (node.cni_bin_dir / plugin).symlink_to(program)
    ipam = {
        "type": "host-local",
        "dataDir": str(node.directory / "host-local"),
        "ranges": [[{"subnet": node.pod_cidr(family)}] for family in node.addresses],
        "routes": [{"dst": _EVERYWHERE[family]} for family in node.addresses],
    }
    conflist = {"cniVersion": "0.4.0", "name": "ptp", "plugins": [{"type": "ptp", "ipam": ipam}]}
    (node.cni_conf_dir / "10-ptp.conflist").write_text(json.dumps(conflist))


def route_and_masquerade(lab: Lab, node: Node) -> None:
    node.set_sysctls({"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1"})
    peers = [peer for peer in lab.nodes if peer is not node]
    for family in lab.families:
        node.ip(f"route add {peer.pod_cidr(family)} via {peer.address(family)}" for peer in peers)
        rule = f"-t nat -A POSTROUTING -s {node.pod_cidr(family)} ! -d {POD_CIDRS[family]} -j MASQUERADE"
        node.run(IPTABLES[family], *rule.split())
