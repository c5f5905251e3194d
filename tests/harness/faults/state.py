"""What a node holds, read without its agent, as lines that are the same whenever the cluster is."""

import json
import re

from tests.harness import node_contents
from tests.harness.faults import state_maps, state_nftables


def _lines(node, *commands):
    return {line.strip() for command in commands for line in node.run(*command.split()).splitlines()}


def links(node):
    return {
        f"{link['ifname']} {link['address']} mtu {link['mtu']} {link['flags']}"
        for link in node_contents.listed(node, "ip", "link")
    }


def addresses(node):
    return {
        f"{link['ifname']} {address['local']}/{address['prefixlen']}"
        for link in node_contents.listed(node, "ip", "address")
        for address in link["addr_info"]
    }


def routes(node):
    return _lines(node, "ip -4 route show table all", "ip -6 route show table all")


def rules(node):
    return {f"{flag} {line}" for flag in ("-4", "-6") for line in _lines(node, f"ip {flag} rule")}


def filters(node):
    """The tc filters, without their programs' ids, which differ with each load."""
    show = 'tc filter show dev $link $hook | sed "s/^/$link $hook /"'
    script = f"for link; do for hook in ingress egress; do {show}; done; done"
    shown = node.run("sh", "-c", script, "sh", *node_contents.link_names(node))
    return {*re.sub(r"(:| id )[0-9]+", "", shown).splitlines(), *_lines(node, "tc qdisc")}


def sysctls(node):
    """The sysctls that can be set for a link, and netfilter's."""
    folders = [f"/proc/sys/net/{name}" for name in ("ipv4/conf", "ipv6/conf", "netfilter", "ipv4/ip_forward")]
    unwanted = [f"--exclude={name}" for name in ("stable_secret", "nf_conntrack_count")]
    return set(node.run("grep", "-rs", ".", *unwanted, *folders, check=False).splitlines())


def files(node):
    folders = (node.state_dir, node.cni_conf_dir, node.cni_bin_dir, node.bpffs_dir)
    paths = [str(path) for folder in folders for path in folder.rglob("*") if not path.is_dir()]
    return {f"{len(paths)} in all", *(re.sub(r"programs/\w+", "programs/LOAD", path) for path in paths)}


def assignments(node):
    recorded = json.loads((node.state_dir / "ipam.json").read_text())["attachments"]
    return {f"{each['podName']} {lease['address']}" for each in recorded for lease in each["veth"]["leases"]}


PARTS = {
    "links": links,
    "addresses": addresses,
    "routes": routes,
    "rules": rules,
    "neighbours": lambda node: set(node_contents.neighbours(node)),
    "filters": filters,
    "sysctls": sysctls,
    "nftables": state_nftables.ruleset,
    "maps": state_maps.entries,
    "flows": lambda node: state_maps.stray_flows(node) | state_nftables.stray_flows(node),
    "files": files,
    "assignments": assignments,
}


def read(node, parts=PARTS):
    return {part: PARTS[part](node) for part in parts}


def differences(fresh, now):
    return [
        f"{part}: {verb} {line}"
        for part in now
        for verb, lines in (("has", now[part] - fresh[part]), ("lacks", fresh[part] - now[part]))
        for line in sorted(lines)
    ]
