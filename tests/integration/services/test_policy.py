"""Policy sees both real ends, though kube-proxy translates and masquerades."""

from contextlib import contextmanager

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from tests.harness.policy.world import check, denials, probes
from tests.harness.prometheus import samples, total
from tests.harness.services.worlds import Stage, in_stages
from tests.harness.world import SERVICE_PORT, query

pytestmark = [pytest.mark.long, in_stages(Stage.NO_SERVICES)]


@contextmanager
def enforced(world, name, **rules):
    """On every pod. Each kind has a watch of its own, so a marker Service would prove nothing."""

    def are_listed(count):
        listed = (str(query(node, "policies")) for node in world.nodes)
        return sum(f"default/{name}" in each for each in listed) == count

    policy = objects.network_policy(name, policyTypes=[each.capitalize() for each in rules], **rules)
    world.lab.apply(policy)
    try:
        eventually(lambda: are_listed(len(world.nodes)), 60)
        yield
    finally:
        world.lab.delete(policy)
        eventually(lambda: are_listed(0), 60)


def everyone_but(*cidrs):
    return [
        {
            "ipBlock": {
                "cidr": everyone,
                "except": [cidr for cidr in cidrs if (":" in cidr) == (":" in everyone)],
            }
        }
        for everyone in ("0.0.0.0/0", "::/0")
    ]


def ways_to(world, server):
    service = world.service(server)
    frontends = [
        (service.ips, SERVICE_PORT),
        (service.balancer_ips, SERVICE_PORT),
        (world.n1.addresses, service.node_port),
    ]
    return [probe for frontend in frontends for probe in probes(world.client, *frontend)]


def test_egress_and_ingress_at_every_address_of_a_service(world):
    local, remote, node, itself = (
        ways_to(world, each) for each in (world.neighbour, world.remote, world.n1, world.client)
    )
    pod_cidrs = [each.pod_cidr(family) for each in world.nodes for family in world.families]
    direct = probes(world.client, world.neighbour.addresses)

    with enforced(world, "no-egress", egress=[]):
        check(allowed=itself, denied=local + remote + node + direct)
        policy = "NetworkPolicy default/no-egress"
        eventually(
            lambda: any(each.get("policy") == policy and "backend" in each for each in denials(world.n1))
        )
        assert total(samples(world.n1, "policy_denials_total", policy=policy)) >= len(
            local + remote + node + direct
        )
    with enforced(world, "no-pods", egress=[{"to": everyone_but(*pod_cidrs)}]):
        check(allowed=node, denied=local + remote)
    with enforced(world, "only-pods", ingress=[{"from": [{"podSelector": {}}]}]):
        check(allowed=local + itself + direct)
    with enforced(world, "not-pods", ingress=[{"from": everyone_but(*pod_cidrs)}]):
        check(denied=local + direct)
