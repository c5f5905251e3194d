"""Checks for what kube-proxy or a previous CNI has left in the kernel."""

import re
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pyroute2.netlink.rtnl import RTM_GETRULE

from control.dpctl.doctor.context import CheckContext
from control.dpctl.doctor.findings import Finding, shell
from dataplane.kernel import nlmsg, rtnl_read
from dataplane.kernel.links import link_name
from dataplane.kernel.rtnl_read import MAIN_TABLE
from dataplane.node.firewall import legacy, nft
from dataplane.problems import some_of

_IPVS_LINK = "kube-ipvs0"
_IPVS_SERVICES = Path("/proc/thread-self/net/ip_vs")
_USUAL_BPFFS = Path("/sys/fs/bpf")
_BIRD_PROTOCOL, _CALICO_PROTOCOL, _IPIP_LINK = 12, 80, "tunl0"
_CILIUM_TABLES = (2004, 2005)  # to and from its proxy
_RULE, _RULE_TABLE = struct.Struct("=B11x"), 15  # struct fib_rule_hdr, FRA_TABLE
_IP_OPTIONS: dict[int, str] = {socket.AF_INET: "-4", socket.AF_INET6: "-6"}
_IPTABLES_TABLES = ("filter", "nat", "mangle", "raw")
_IPTABLES_OF_FAMILY = {"ip": "iptables-nft", "ip6": "ip6tables-nft"}


class Product(NamedTuple):
    """The traces by which kube-proxy or a CNI is recognised.

    `chains` matches the start of its iptables chains' names, in Python and in `grep -E` alike.

    `pod_links` matches the names of its pods' links. `pins` are patterns below the BPF file system's root.
    """

    name: str
    chains: str
    tables: tuple[str, ...] = ()
    links: tuple[str, ...] = ()
    pod_links: str = ""
    pins: tuple[str, ...] = ()


# Not all of KUBE-: the kubelet keeps KUBE-FIREWALL, KUBE-KUBELET-CANARY and KUBE-IPTABLES-HINT.
KUBE_PROXY = Product(
    "kube-proxy",
    "KUBE-(SERVICES|SVC-|SVL-|SEP-|EXT|FW-|XLB-|NODE-?PORT|POSTROUTING|FORWARD|MARK-MASQ|PROXY-|IPVS-"
    "|LOAD-BALANCER|SOURCE-RANGES)",
    ("kube-proxy",),
)
PREVIOUS_CNIS = (
    Product(
        "flannel",
        "FLANNEL-",
        ("flannel-ipv4", "flannel-ipv6"),
        ("flannel.1", "flannel-v6.1", "flannel-wg", "flannel-wg-v6", "flannel0", "flannel.ipip"),
    ),
    Product(
        "Calico",
        "cali-",
        ("calico",),
        ("vxlan.calico", "vxlan-v6.calico", "wireguard.cali", "wg-v6.cali", "bpfin.cali"),
        pod_links="cali[0-9a-f]{11}",
        pins=("tc/globals/cali_*",),
    ),
    Product(
        "Cilium",
        "(OLD_)?CILIUM_",
        links=("cilium_host", "cilium_vxlan", "cilium_geneve", "cilium_wg0", "lxc_health"),
        pod_links="lxc[0-9a-f]{12}",
        pins=("cilium/*", "tc/globals/cilium_*"),
    ),
    Product("Weave Net", "WEAVE", (), ("weave", "vxlan-6784")),
    Product("kube-router", "KUBE-(ROUTER-|POD-FW-|NWPLCY-)", (), ("kube-bridge", "kube-dummy-if")),
    Product("kindnet", "KIND-MASQ-AGENT", ("kindnet-ipmasq", "kindnet-network-policies")),
    Product("Antrea", "ANTREA-", (), ("antrea-gw0",)),
    Product("ip-masq-agent", "IP-MASQ-AGENT"),
    Product("the bridge plugin", "", (), ("cni0", "cbr0")),
)


class Rules(NamedTuple):
    """The node's nftables `tables`, as family and name, and its iptables `chains`, by their program."""

    tables: set[tuple[str, str]]
    chains: dict[str, set[str]]


def check_kube_proxy(context: CheckContext) -> Iterator[Finding]:
    """Report kube-proxy's rules, unless the agent runs with --no-services."""
    if context.agent.carries_services:
        remedy = "Delete its DaemonSet, then remove them. To keep it, run the agent with --no-services."
        yield from _rules_of(KUBE_PROXY, _read_rules(), remedy)
        yield from _ipvs(remedy)


def check_previous_cni(context: CheckContext) -> Iterator[Finding]:
    rules, links = _read_rules(), {name for _, name in socket.if_nameindex()}
    remedy = "Uninstall it and recreate the pods that it made, which may need this. Then remove it."
    for product in PREVIOUS_CNIS:
        yield from _rules_of(product, rules, remedy)
        for link in sorted(links.intersection(product.links)):
            yield Finding(
                f"{product.name} has left the link {link}", remedy, shell("ip", "link", "del", link)
            )
        if pods := [link for link in links if re.fullmatch(product.pod_links, link)]:
            yield Finding(
                f"pods of {product.name} are still here, at {some_of(pods)}",
                "Recreate them. Until then the agent enforces no policy on them.",
            )
        yield from _pins_of(product, {_USUAL_BPFFS, context.pins.parent})
    yield from _calico_routes(remedy)
    yield from _cilium_routing_rules(remedy)


def _pins_of(product: Product, roots: set[Path]) -> Iterator[Finding]:
    """Report a product's BPF pins.

    No command is offered: programs that outlive their pins lose their tail calls, and drop packets.
    """
    if pins := [pin for root in roots for pattern in product.pins for pin in root.glob(pattern)]:
        yield Finding(
            f"{product.name} has left BPF pins, so its programs may still run: {some_of(pins)}",
            "Uninstall it, and reboot the node. Deleting the pins alone leaves programs attached.",
        )


def _calico_routes(remedy: str) -> Iterator[Finding]:
    """Report Calico's routes. BIRD may be the operator's own, so only its routes into IPIP count."""
    from_felix = rtnl_read.routes(lambda _, *place: place == (MAIN_TABLE, _CALICO_PROTOCOL))
    from_bird = rtnl_read.routes(lambda _, *place: place == (MAIN_TABLE, _BIRD_PROTOCOL))
    tunnelled = [each for each in from_bird if _IPIP_LINK in map(link_name, each.links)]
    for routes, selector in (from_felix, ("proto", _CALICO_PROTOCOL)), (tunnelled, ("dev", _IPIP_LINK)):
        own = [each.destination for each in routes]
        for version in sorted({each.version for each in own}):
            yield Finding(
                f"Calico has left routes to {some_of(each for each in own if each.version == version)}",
                remedy,
                shell("ip", f"-{version}", "route", "flush", *selector),
            )


def _cilium_routing_rules(remedy: str) -> Iterator[Finding]:
    for (family,), rule in nlmsg.dump(RTM_GETRULE, _RULE):
        if (table := nlmsg.integer(rule.get(_RULE_TABLE))) in _CILIUM_TABLES and family in _IP_OPTIONS:
            yield Finding(
                f"Cilium has left a routing rule that leads to table {table}",
                remedy,
                shell("ip", _IP_OPTIONS[family], "rule", "del", "table", table),
            )


def _rules_of(product: Product, rules: Rules, remedy: str) -> Iterator[Finding]:
    for family, table in sorted(rules.tables):
        if table in product.tables:
            command = shell("nft", "delete", "table", family, table)
            yield Finding(f"{product.name} has rules in the nftables table {family} {table}", remedy, command)
    for program, chains in sorted(rules.chains.items()):
        if product.chains and (own := list(filter(re.compile(product.chains).match, chains))):
            without = shell("grep", "-vE", f"(^:|-[Ajg] ){product.chains}")
            command = f"{program}-save | {without} | {program}-restore"
            yield Finding(f"{product.name} has rules in {program}: {some_of(own)}", remedy, command)


def _ipvs(remedy: str) -> Iterator[Finding]:
    """Report kube-proxy's IPVS state. Without its link, virtual servers may be keepalived's."""
    if _IPVS_LINK not in {name for _, name in socket.if_nameindex()}:
        return
    servers = 0
    with suppress(FileNotFoundError):
        servers = len(re.findall(r"^(?:TCP|UDP|SCTP) ", _IPVS_SERVICES.read_text(), re.MULTILINE))
    yield Finding(
        f"kube-proxy has the link {_IPVS_LINK} and {servers} IPVS virtual server(s)",
        remedy,
        f"{'ipvsadm --clear && ' if servers else ''}ip link del {_IPVS_LINK}",
    )


def _read_rules() -> Rules:
    rules = Rules(set(), {})
    with suppress(OSError):  # a kernel without nftables has no such chains
        for family, table, chain in nft.chain_names():
            rules.tables.add((family, table))
            if family in _IPTABLES_OF_FAMILY and table in _IPTABLES_TABLES:
                rules.chains.setdefault(_IPTABLES_OF_FAMILY[family], set()).add(chain)
    for each in legacy.FAMILIES:
        tables = (legacy.LegacyTable(each, name) for name in legacy.table_names(each))
        rules.chains[each.program] = {chain for table in tables for chain in table.chain_names()}
    return rules
