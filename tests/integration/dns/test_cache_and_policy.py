"""A cached answer passes no rule, so only a pod that may ask gets one."""

import pytest

from control.lab import objects
from tests.harness.dns import WEB, learn, resolve, server_stopped
from tests.harness.lab.coredns import CLUSTER_DNS
from tests.harness.probes import SILENCE
from tests.harness.world import query


@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_either_end_s_policy_keeps_a_pod_from_the_cache(world, family, direction):
    """The server's ingress is enforced on another node than the cache's."""
    client, neighbour = world.client.manifest(), world.neighbour.manifest()
    client["metadata"]["labels"], neighbour["metadata"]["labels"] = {"dns": "no"}, {"dns": "yes"}
    if direction == "ingress":
        rules = [{"from": [{"podSelector": {"matchLabels": {"dns": "yes"}}}]}]
        policy = objects.network_policy("dns", ingress=rules)
    else:
        policy = objects.network_policy("dns", {"dns": "no"}, policyTypes=["Egress"])
    query(world.n1, "dns-flush")
    learn(world, family, WEB)
    world.lab.apply(client, neighbour, policy)
    try:
        world.settle()
        learn(world, family, WEB, pod=world.neighbour)
        with server_stopped(world):
            assert resolve(world.neighbour, CLUSTER_DNS[family], WEB).answer
        with pytest.raises(TimeoutError):
            resolve(world.client, CLUSTER_DNS[family], WEB, timeout=SILENCE)
    finally:
        world.lab.delete(policy)
        world.lab.apply(world.client.manifest(), world.neighbour.manifest())
        world.settle()
    learn(world, family, WEB)
    with server_stopped(world):
        assert resolve(world.client, CLUSTER_DNS[family], WEB).answer
