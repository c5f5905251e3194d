"""What a node's kernel and folders hold, read without the agent."""

import json
import socket
from contextlib import contextmanager
from ipaddress import ip_address, ip_network
from pathlib import Path

from pyroute2.netlink import rtnl

from dataplane.addresses import gateway_of
from dataplane.kernel import nlmsg

_SYSCTL_FOLDERS = ("ipv4/conf", "ipv6/conf", "netfilter")
_FOLLOWS_FORWARDING = Path("/proc/sys/net/ipv4/conf/all/accept_redirects")


def listed(node, program, *command):
    return json.loads(node.run(program, "-j", *command) or "[]")


def link_names(node):
    return {link["ifname"] for link in listed(node, "ip", "link")}


def routes(node):
    """The node's routes, without those of link-local addresses, which the kernel adds in its own time."""
    lines = [line for flag in ("-4", "-6") for line in node.run("ip", flag, "route").splitlines()]
    return sorted(line for line in lines if not line.startswith("fe80"))


def filters(node):
    return {
        (link["ifname"], hook): shown
        for link in listed(node, "ip", "link")
        for hook in ("ingress", "egress")
        if (shown := node.run("tc", "filter", "show", "dev", link["ifname"], hook))
    }


def tables(node):
    return node.run("nft", "list", "tables").splitlines()


def pins(node):
    return sorted(path.name for path in node.bpffs_dir.parent.rglob("*") if path.suffix != ".debug")


def neighbours(node):
    entries = node.run("ip", "neigh", "show", "nud", "permanent") + node.run("ip", "neigh", "show", "proxy")
    remotes = [line for line in node.run("bridge", "fdb").splitlines() if " dst " in line]
    return sorted(entries.splitlines() + remotes)


def sysctls(node):
    """The sysctls that can be set. Forwarding is left out, since it is meant to stay on."""
    with node.entered():
        return {
            str(path): path.read_text()
            for folder in _SYSCTL_FOLDERS
            for path in Path("/proc/sys/net", folder).rglob("*")
            if path.is_file() and path.stat().st_mode & 0o200
            if path.name not in ("forwarding", "stable_secret") and path != _FOLLOWS_FORWARDING
        }


def snapshot(node):
    return {
        "links": {
            (link["ifname"], link["mtu"], "UP" in link["flags"], "xdp" in link)
            for link in listed(node, "ip", "link")
        },
        "addresses": {
            (link["ifname"], address["local"])
            for link in listed(node, "ip", "address")
            for address in link["addr_info"]
            if address["scope"] == "global"
        },
        "routes": routes(node),
        "rules": node.run("ip", "-4", "rule") + node.run("ip", "-6", "rule"),
        "neighbours": neighbours(node),
        "qdiscs": node.run("tc", "qdisc"),
        "filters": filters(node),
        "tables": tables(node),
        "pins": pins(node),
        "sysctls": sysctls(node),
    }


@contextmanager
def writes_heard(node):
    """Yields a list, which afterwards holds the kind of each change of a link, address, route or filter."""
    groups = rtnl.RTMGRP_LINK | rtnl.RTMGRP_TC | rtnl.RTMGRP_IPV4_IFADDR
    groups |= rtnl.RTMGRP_IPV4_ROUTE | rtnl.RTMGRP_IPV6_ROUTE | rtnl.RTMGRP_NEIGH
    heard = []
    with node.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK) as listener:
        listener.bind((0, groups))
        yield heard
        try:
            while True:
                # Port 0 is the kernel, which resolves neighbours and link-local addresses by itself.
                heard += [e.kind for e in nlmsg.receive(listener) if e.port or e.kind == rtnl.RTM_NEWLINK]
        except BlockingIOError:
            pass


def unowned(node):
    """Return a test for whether an address is in the node's pod CIDRs, but held by no pod or gateway."""
    cidrs = [ip_network(node.pod_cidr(family)) for family in (4, 6)]
    pinned = listed(node, "ip", "neigh", "show", "nud", "permanent")
    held = {*map(gateway_of, cidrs), *(ip_address(entry["dst"]) for entry in pinned)}
    return lambda address: address not in held and any(address in cidr for cidr in cidrs)
