"""Encryption on other shapes of node, and with other flags. Each cluster has both backends."""

import pytest

from control.lab.traffic import ask, eventually
from tests.harness.encryption import EncryptedWorld, check_paths, paths_between_nodes
from tests.harness.lab.shapes import shapes_named
from tests.harness.probes import outcome
from tests.harness.vm.values import PATIENCE
from tests.harness.wiretap import wiretap
from tests.harness.world import PORT, query

# The agents' flags, and the lab's options.
CLUSTERS = {
    "ipv6-only-native": (["--routing=native"], {"families": [6], "shapes": shapes_named("second-nic")}),
    "bridge-firewall-blocklist": ([], {"shapes": shapes_named("bridge", "firewall", "blocklist")}),
    "no-services-two-addresses": (["--no-services"], {"shapes": shapes_named("two-addresses")}),
}


class ShapedWorld(EncryptedWorld):
    def settle(self):
        if "--no-services" not in self.n1.agent_args:
            super().settle()


@pytest.mark.parametrize("cluster", CLUSTERS)
def test_every_path_is_encrypted(in_sandbox, cluster):
    flags, options = CLUSTERS[cluster]
    with ShapedWorld(("ebpf", "netlink"), "--encryption=require", *flags, **options) as world:
        pairs = ((world.client, world.remote), (world.remote, world.client))
        paths = [path for pair in pairs for path in paths_between_nodes(world, *pair)]
        paths = [path for path in paths if "--no-services" not in flags or path[2] == PORT]
        with wiretap(world.lab) as clear:
            check_paths(paths)
            for path in paths:
                assert ask(*path, payload=bytes(50_000), timeout=PATIENCE).payload == bytes(50_000), path
            for pod in (world.client, world.remote):
                for address in world.internet.values():
                    assert outcome(pod, address, PORT, timeout=PATIENCE) == "outside"
        assert clear == []
        for node in world.nodes:
            eventually(lambda: query(node, "status")["problems"] == [], PATIENCE)  # noqa: B023
