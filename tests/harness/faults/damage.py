"""What someone else does to a node's network. Packets may be lost until the agent has put it right."""

import shutil
import time
from signal import SIGKILL

from control.lab.topology import UPLINK
from dataplane.kernel.tags import ROUTE_PROTOCOL, TUNNEL_NAME
from dataplane.node.veth import veth_name
from tests.harness.faults.kills import start
from tests.harness.node_contents import link_names

_NETWORK = ("links", "addresses", "routes", "neighbours")


def _link_of(pod):
    return veth_name(pod.container_id, "eth0")


def _flap(host, link, chance):
    host.ip([f"link set {link} down"])
    time.sleep(chance.uniform(0, 0.8))
    host.ip([f"link set {link} up"])


def flap_carrier(storm, site, chance):
    with storm.repair_of(site, *_NETWORK):
        _flap(storm.cluster.lab.topology.switch, site.node.name, chance)


def flap_uplink(storm, site, chance):
    """Flap the uplink, then put its IPv6 address and routes back, as the node's network manager would."""
    node, gateways = site.node, storm.cluster.lab.outside.addresses.values()
    with storm.repair_of(site, *_NETWORK, resets=True):
        _flap(node, UPLINK, chance)
        node.ip([f"address add {node.address(6)}/64 dev {UPLINK}"])
        node.ip(f"route add default via {gateway}" for gateway in gateways)


def flap_own_links(storm, site, chance):
    with storm.repair_of(site, *_NETWORK):
        for link in (_link_of(chance.choice(site.pods)), TUNNEL_NAME):
            _flap(site.node, link, chance)


def delete_tunnel(storm, site, chance):
    with storm.repair_of(site, *_NETWORK, "filters", resets=True):
        site.node.ip([f"link del {TUNNEL_NAME}"])


def delete_routes(storm, site, chance):
    with storm.repair_of(site, *_NETWORK):
        _flush_routes(site.node)
        for link in (_link_of(chance.choice(site.pods)), TUNNEL_NAME):
            site.node.run("ip", "neigh", "flush", "dev", link, "nud", "permanent", check=False)


def _flush_routes(node):
    for family in ("-4", "-6"):  # it gives up if the agent is faster
        node.run("ip", family, "route", "flush", "proto", str(ROUTE_PROTOCOL), check=False)


def turn_off_forwarding(storm, site, chance):
    with storm.repair_of(site, "sysctls"):
        site.node.set_sysctls({chance.choice(("ipv4/ip_forward", "ipv6/conf/all/forwarding")): "0"})


def delete_one_hook_or_table(storm, site, chance):
    """Delete one tc hook or nftables table.

    Policy must hold: eBPF enforces it at a packet's next hook, and the netlink backend in its other table.
    """
    node, pod = site.node, chance.choice(site.pods)
    link = chance.choice((UPLINK, TUNNEL_NAME, "lo", _link_of(pod), _link_of(pod)))
    if site.backend == "ebpf":
        hook = "egress" if link == "lo" else chance.choice(("ingress", "egress"))
        command = chance.choice((f"tc qdisc del dev {link} clsact", f"tc filter del dev {link} {hook}"))
    else:
        command = f"nft {chance.choice(('delete', 'flush'))} table inet dataplane"

    def passes_no_other_hook(attempt):
        return _link_of(site.isolated) in command and attempt.address in node.addresses.values()

    with storm.repair_of(site, "filters", "nftables", resets=True, exposes=passes_no_other_hook):
        node.run(*command.split())


def delete_all_hooks_and_tables(storm, site, chance):
    with storm.repair_of(site, "filters", "nftables", resets=True, exposes=lambda attempt: True):
        _strip(site)


def _strip(site):
    site.node.run("nft", "flush", "ruleset")
    if site.backend == "ebpf":  # a pod of the churn may have no hooks yet, or be gone
        commands = "".join(f"qdisc del dev {link} clsact\n" for link in link_names(site.node))
        site.node.run("tc", "-force", "-batch", "-", stdin=commands, check=False)


def wreck_while_agent_is_down(storm, site, chance):
    """Kill the agent and delete its hooks, tables and routes. The next one must repair them, ready or not."""
    with storm.repair_of(site, *_NETWORK, "filters", "nftables", resets=True, exposes=lambda attempt: True):
        site.node.stop_agent(SIGKILL)
        _strip(site)
        _flush_routes(site.node)
        site.node.ip([f"link set {_link_of(chance.choice(site.pods))} down"])
        site.node.start_agent(wait=False)


def start_from_nothing(site):
    """Restart the agent on a node where only the pods' links and their record are left."""
    site.node.stop_agent(SIGKILL)
    _strip(site)
    _flush_routes(site.node)
    site.node.ip([f"link del {TUNNEL_NAME}"])
    if site.backend == "ebpf":
        shutil.rmtree(site.node.bpffs_dir)
    start(site.node)
