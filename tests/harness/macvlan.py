"""Secondary networks as Multus makes them: the real plugin, then the annotation that reports it."""

import itertools
import json
import os
import subprocess

from tests.harness.prerequisites import REFERENCE_PLUGINS

_hosts = itertools.count(2)


def attach(pod, subnet=0, interface="net1"):
    """Give the pod a macvlan interface on its node's uplink, and return its addresses by family."""
    host = next(_hosts)
    addresses = {4: f"172.30.{subnet}.{host}", 6: f"fd00:30:{subnet + 1}::{host}"}
    ipam = {
        "type": "static",
        "addresses": [{"address": f"{addresses[4]}/24"}, {"address": f"{addresses[6]}/64"}],
    }
    config = {"cniVersion": "1.0.0", "name": "side", "type": "macvlan", "master": "eth0", "ipam": ipam}
    environment = {
        "PATH": os.environ["PATH"],
        "CNI_COMMAND": "ADD",
        "CNI_CONTAINERID": pod.container_id,
        "CNI_NETNS": str(pod.namespace),
        "CNI_IFNAME": interface,
        "CNI_PATH": str(REFERENCE_PLUGINS),
    }
    pod.set_sysctls({"ipv6/conf/default/accept_dad": "0"})  # which would take seconds
    # All subnets share one switch, and a pod would answer for each address on each of its interfaces.
    pod.set_sysctls({"ipv4/conf/default/arp_ignore": "1", "ipv4/conf/default/arp_announce": "2"})
    with pod.node.entered():
        subprocess.run(
            [REFERENCE_PLUGINS / "macvlan"], input=json.dumps(config), env=environment, text=True, check=True
        )
    return addresses


def annotated(pod, networks, attached=None):
    """The pod's manifest. `attached` holds a network and addresses by interface."""
    annotations = {"k8s.v1.cni.cncf.io/networks": networks}
    if attached:
        own = {"name": "dataplane", "interface": "eth0", "ips": list(pod.addresses.values()), "default": True}
        others = (
            {"name": network, "interface": interface, "ips": list(addresses.values())}
            for interface, (network, addresses) in attached.items()
        )
        annotations["k8s.v1.cni.cncf.io/network-status"] = json.dumps([own, *others], indent=4)
    manifest = pod.manifest()
    manifest["metadata"]["annotations"] = annotations
    return manifest
