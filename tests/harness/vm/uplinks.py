"""Kinds of uplink. Each takes the place of the lab's eth0 under running agents, and gives it back."""

import os
from base64 import b64encode
from contextlib import contextmanager
from ipaddress import ip_network
from itertools import permutations

from pyroute2 import WireGuard

from control.lab.topology import UPLINK

PREFIX_LENGTHS = {4: 24, 6: 64}
WIREGUARD_PORT = 51820


def move_addresses(lab, host, old, new):
    host.set_sysctls({f"ipv6/conf/{new}/accept_dad": "0"})
    addresses = [f"{address}/{PREFIX_LENGTHS[family]}" for family, address in host.addresses.items()]
    gateways = [] if host is lab.outside else lab.outside.addresses.values()
    host.ip(
        [
            f"address flush dev {old} scope global",
            f"link set {new} up",
            *(f"address add {address} dev {new}" for address in addresses),
            *(f"route replace default via {gateway} dev {new}" for gateway in gateways),
        ]
    )


@contextmanager
def bond(lab):
    """Make the uplink a bond of eth0 and a second cable. It has the MAC of eth0, the first link to join."""
    switch = lab.topology.switch
    for node in lab.nodes:
        switch.ip(
            [
                f"link add {node.name}-spare type veth peer name spare netns {node.namespace}",
                f"link set {node.name}-spare master bridge0 up",
            ]
        )
        node.ip(
            [
                "link add bond0 type bond mode active-backup miimon 100",
                f"link set {UPLINK} down",
                f"link set {UPLINK} master bond0",
                "link set spare master bond0",
            ]
        )
        move_addresses(lab, node, UPLINK, "bond0")
    yield "bond0"
    for node in lab.nodes:
        node.ip(["link delete bond0", "link delete spare"])
        move_addresses(lab, node, UPLINK, UPLINK)


@contextmanager
def _tagged(lab, parent, cables):
    """Put the nodes on a VLAN over `parent`. `cables` are suffixes of the switch ports that now need tags."""
    ports = [node.name + cable for node in lab.nodes for cable in cables]
    for port in ports:
        lab.topology.switch.ip(
            [
                f"link set {port} nomaster",
                f"link add link {port} name {port}.7 type vlan id 7",
                f"link set {port}.7 master bridge0 up",
            ]
        )
    for node in lab.nodes:
        node.ip([f"link add link {parent} name vlan7 type vlan id 7"])
        move_addresses(lab, node, parent, "vlan7")
    yield "vlan7"
    for port in ports:
        lab.topology.switch.ip([f"link delete {port}.7", f"link set {port} master bridge0"])
    for node in lab.nodes:
        node.ip(["link delete vlan7"])
        move_addresses(lab, node, parent, parent)


@contextmanager
def vlan(lab):
    """Make the uplink a VLAN. Its parent is on a network of its own, so that packets pass two uplinks."""
    with _tagged(lab, UPLINK, [""]) as link:
        for node in lab.nodes:
            addresses = f"172.31.0.{node.number}/24", f"fd00:31::{node.number}/64"
            node.ip(f"address add {address} dev {UPLINK}" for address in addresses)
        yield link


@contextmanager
def vlan_on_bond(lab):
    with bond(lab) as parent, _tagged(lab, parent, ["", "-spare"]) as link:
        yield link


@contextmanager
def wireguard(lab):
    """Move the nodes' addresses and default routes to WireGuard. eth0 carries only what it has encrypted."""
    hosts = (lab.outside, *lab.nodes)
    underlay = {host: f"172.31.0.{number}" for number, host in enumerate(hosts, 1)}
    keys = {}
    for host in hosts:
        host.ip(["link add wg0 type wireguard"])
        with host.entered(), WireGuard() as link:
            link.set("wg0", private_key=b64encode(os.urandom(32)).decode(), listen_port=WIREGUARD_PORT)
            keys[host] = link.info("wg0")[0].get("WGDEVICE_A_PUBLIC_KEY")
    for host, peer in permutations(hosts, 2):
        networks = ["0.0.0.0/0", "::/0"]
        if peer is not lab.outside:
            networks = [*(str(ip_network(each)) for each in peer.addresses.values())]
            networks += map(peer.pod_cidr, lab.families)
        endpoint = {"endpoint_addr": underlay[peer], "endpoint_port": WIREGUARD_PORT}
        with host.entered(), WireGuard() as link:
            link.set("wg0", peer={"public_key": keys[peer], "allowed_ips": networks, **endpoint})
    for host in hosts:
        move_addresses(lab, host, UPLINK, "wg0")
        host.ip([f"address add {underlay[host]}/24 dev {UPLINK}"])
    yield "wg0"
    for host in hosts:
        host.ip(["link delete wg0"])
        move_addresses(lab, host, UPLINK, UPLINK)
