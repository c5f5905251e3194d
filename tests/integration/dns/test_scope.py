"""A pod gets only the answers that it was itself given."""

import dns.rcode

from tests.harness.dns import SECRET, WEB, cached, learn, resolve, server_stopped
from tests.harness.lab.coredns import CLUSTER_DNS


def test_a_pod_that_the_server_blocks_does_not_get_another_s_answer(world, family):
    learn(world, family, SECRET)
    answers = [resolve(world.neighbour, CLUSTER_DNS[family], SECRET) for _ in range(20)]
    assert {answer.rcode() for answer in answers} == {dns.rcode.REFUSED}
    with server_stopped(world):
        assert resolve(world.client, CLUSTER_DNS[family], SECRET).answer


def test_a_pod_s_entries_go_with_it(world):
    pod = world.pod(world.n1)
    for family in world.families:
        learn(world, family, WEB, pod=pod)
    world.remove_pod(pod)
    assert not any(cached(world, address) for address in pod.addresses.values())
