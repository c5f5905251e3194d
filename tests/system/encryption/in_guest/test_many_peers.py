"""One node's WireGuard link among many made-up peers."""

import time
from base64 import b64encode
from dataclasses import replace
from ipaddress import ip_address, ip_network
from random import Random
from unittest.mock import patch

import pytest
from pyroute2 import IPRoute

from control.lab.cluster import Lab
from dataplane.node.encryption.encryption import EncryptionOptions
from dataplane.node.encryption.plan import Mode
from dataplane.node.encryption.wireguard import WireGuardDevice
from dataplane.node.host_links import read_host_links
from dataplane.node.network import NetworkOptions, NodeNetwork
from dataplane.node.paths import Routing
from dataplane.state import Peer, WireGuardKey


def made_up(number, seed=0):
    key = WireGuardKey(b64encode(Random(f"{number} {seed}").randbytes(32)).decode(), 8474, is_required=True)
    addresses = (ip_address("172.20.0.0") + number, ip_address("fd00:20::") + number)
    cidrs = (
        ip_network((ip_address("10.128.0.0") + (number << 8), 24)),
        ip_network(f"fd00:10:128:{number:x}::/64"),
    )
    return Peer(addresses, cidrs, wireguard=key)


@pytest.fixture
def node(in_sandbox):
    with Lab(1, agents=False) as lab:
        # Without a route to them, WireGuard spends no time on sending to the peers.
        lab.nodes[0].ip(["route add unreachable 172.20.0.0/16"])
        with lab.nodes[0].entered():
            yield lab.nodes[0]


def test_one_peers_change_touches_only_that_peer(node, problems, request):
    count = 5000 if request.config.getoption("--exhaustive") else 100
    own = replace(made_up(0), addresses=tuple(map(ip_address, node.addresses.values())), wireguard=None)
    peers = {f"n{number}": made_up(number) for number in range(1, count + 1)}
    with IPRoute() as iproute:
        options = NetworkOptions(Routing.AUTO, 8473, 219, None, EncryptionOptions(Mode.REQUIRE, 8474))
        network = NodeNetwork(iproute, options, problems)
        device = WireGuardDevice(iproute, network.writer)

        def writes_of(action):
            """The keys of the WireGuard peers that it writes, and the number of its other writes."""
            with (
                patch.object(
                    WireGuardDevice, "put_peer", autospec=True, side_effect=WireGuardDevice.put_peer
                ) as put,
                patch.object(
                    WireGuardDevice, "delete_peer", autospec=True, side_effect=WireGuardDevice.delete_peer
                ) as delete,
                patch.object(network.writer, "request", side_effect=network.writer.request) as others,
            ):
                started = time.thread_time()
                action()
                print(f"{put.call_count} of {count} peers, {time.thread_time() - started:.3f} s")
            return {call.args[1] for call in put.call_args_list + delete.call_args_list}, others.call_count

        def reconcile():
            network.reconcile(own, read_host_links(own, ()), (), has_nat=False)

        def change(peer):
            return writes_of(lambda: network.update_peers({"n7": peer}))

        network.update_peers(peers)
        assert len(writes_of(reconcile)[0]) == count
        old, new = (made_up(7, seed).wireguard.public_key for seed in (0, 1))
        assert change(made_up(7, seed=1)) == ({old, new}, 0)
        assert change(None) == ({new}, 8)
        assert change(made_up(7)) == ({old}, 8)
        assert not network.is_incomplete
        assert writes_of(network.follow_handshakes) == writes_of(reconcile) == (set(), 0)
        assert {key: set(map(str, each.networks)) for key, each in device.read().configs().items()} == {
            peer.wireguard.public_key: {
                *map(str, peer.pod_cidrs),
                *(str(ip_network(a)) for a in peer.addresses),
            }
            for peer in peers.values()
        }
        node.run("ip", "link", "set", "dpwg", "down")
        device.delete_peer(old)
        assert not network.follow_handshakes()
        assert writes_of(reconcile)[0] == {old}
    assert problems.lines() == []
