"""Clients that vanish without a word, whose flows must not stay."""

import time
from contextlib import ExitStack

from control.lab.traffic import Connection, EchoServer, eventually
from dataplane.ebpf import dump, flow_table
from tests.harness.faults.cluster import PATIENCE
from tests.harness.probes import nft_table

_PORT = 7071


def vanish_clients(storm, chance):
    (site,) = [site for site in storm.cluster.sites if site.backend == "ebpf"]
    addresses = [*site.client.addresses.values()] * chance.randint(1, 5)
    check_flows_go(site.node, storm.cluster.other(site).server, site.client, _PORT, addresses, _PORT)


def check_flows_go(node, client, server, server_port, addresses, port):
    """Check that vanished clients' flows leave `node` two minutes after the server has closed its sockets."""
    with ExitStack() as stack:
        maps = stack.enter_context(dump.opened_maps(node.bpffs_dir))
        with EchoServer(server, server_port):
            for address in addresses:
                assert (
                    stack.enter_context(Connection(client, address, port, timeout=PATIENCE)).ask().server
                    == server.name
                )
            vanish = f"chain gone {{ type filter hook input priority 0; tcp sport {port} drop; }}"
            stack.enter_context(nft_table(client, vanish))
            assert _age_by_two_minutes(maps, server_port) == len(addresses)
        eventually(lambda: _age_by_two_minutes(maps, server_port) == 0, PATIENCE)


def _age_by_two_minutes(maps, server_port):
    """Make the port's flows look two minutes idle, and return how many there are."""
    keys = (entry for name in flow_table.INDEXES for entry in maps[name].items())
    slots = [
        reference["slot"]
        for key, reference in keys
        if reference["side"] and key["source_port"] == server_port
    ]
    long_ago = time.monotonic_ns() - 121 * 10**9
    for slot in slots:
        holder = flow_table.holder_of(maps, slot)
        if (flow := holder.get(slot)) and flow["state"] == "live" and flow["last_seen"] > long_ago:
            holder.put(slot, {**flow, "last_seen": long_ago})
    return len(slots)
