"""Passing the limits of network policy on the eBPF backend."""

import pytest

from control.lab import objects
from control.lab.traffic import eventually
from tests.harness.agents import restart, status, wait_until_healthy
from tests.harness.policy.world import audited
from tests.harness.probes import outcome
from tests.harness.small_limits import applied, check_full, metric, told
from tests.harness.steady import reached, steady_traffic
from tests.harness.world import PORT

pytestmark = pytest.mark.long


def admitting(world, pod, *rules):
    pod.labels = {"name": pod.name}
    world.lab.apply(pod.manifest())
    return objects.network_policy(pod.name, pod.labels, ingress=list(rules))


def on_ports(*ports):
    return {"ports": [{"protocol": "TCP", "port": port} for port in ports]}


def answers(world, pod, protocol="tcp"):
    return outcome(world.remote, pod.address(4), PORT, protocol) == pod.name


def test_only_the_pod_whose_rules_do_not_fit_is_cut_off_until_there_is_room(world):
    first = admitting(world, world.client, on_ports(PORT, *range(1, 50, 2)))
    second = admitting(world, world.neighbour, on_ports(PORT, *range(1, 50, 2)))
    with applied(world, first):
        world.settle()
        world.lab.apply(second)
        assert "raise --limit policy_entries" in told(world.n1, "the policy maps are full at 40 entries")
        assert status(world.n1)["ready"]
        assert answers(world, world.client) and not answers(world, world.client, "udp")
        assert not answers(world, world.neighbour) and not answers(world, world.neighbour, "udp")

        world.lab.apply(admitting(world, world.client, on_ports(*range(1, 50, 2))))
        world.settle()
        assert not answers(world, world.client), "other changes must go on"
    eventually(lambda: answers(world, world.neighbour))
    assert not answers(world, world.neighbour, "udp")
    world.lab.delete(second)


def test_rules_under_audit_give_way_to_enforced_ones(world):
    tried = audited(admitting(world, world.client, on_ports(*range(1, 50, 2))))
    enforced = admitting(world, world.neighbour, on_ports(PORT, *range(1, 50, 2)))
    with applied(world, tried):
        world.settle()
        with applied(world, enforced):
            told(world.n1, "the policies under audit record nothing")
            assert answers(world, world.client, "udp") and answers(world, world.neighbour)
            assert not answers(world, world.neighbour, "udp")
        wait_until_healthy(world.n1)


def test_addresses_too_many_close_their_pod_and_hold_up_no_other_rules(world):
    with applied(world, admitting(world, world.client, on_ports(PORT))):
        world.settle()
        blocks = [{"ipBlock": {"cidr": f"172.16.{2 * n}.0/24"}} for n in range(41)]
        world.lab.apply(admitting(world, world.client, {"from": blocks}))
        told(world.n1, "not in force as it is written: the BPF map policy_classes is full at 40 entries")
        assert metric(world.n1, "ready") == 0
        assert metric(world.n1, "policy_faults", cause="kernel") == 1
        assert not answers(world, world.client) and answers(world, world.neighbour, "udp")
        with applied(world, admitting(world, world.neighbour, on_ports(PORT))):
            eventually(lambda: not answers(world, world.neighbour, "udp"))
            assert answers(world, world.neighbour)

        remote = {"ipBlock": {"cidr": f"{world.remote.address(4)}/32"}}
        world.lab.apply(admitting(world, world.client, {"from": [remote, *blocks[:20]]}))
        eventually(lambda: answers(world, world.client))


def test_rules_past_the_counters_of_denials_still_deny(world):
    def meet_three_rules():
        before = metric(world.n1, "drops_total", reason="policy_denied")
        assert not answers(world, world.client, "udp") and not answers(world, world.neighbour, "udp")
        assert outcome(world.client, world.remote.address(4), PORT, "udp") == "dropped"
        assert metric(world.n1, "drops_total", reason="policy_denied") == before + 3

    closed = [admitting(world, pod) for pod in (world.client, world.neighbour)]
    with applied(
        world, *closed, objects.network_policy("no-way-out", {"name": "client"}, policyTypes=["Egress"])
    ):
        world.settle()
        check_full(world.n1, "denials", "--limit denials", meet_three_rules)
        meet_three_rules()
    eventually(lambda: metric(world.n1, "map_entries", map="denials") < 2)


def test_no_forbidden_packet_passes_while_the_policy_maps_are_replaced(world):
    def forbidden_packets():
        return world.client.run("cat", "/proc/net/snmp").split("Udp: ")[2].split()[:2]

    with applied(world, admitting(world, world.client, on_ports(PORT))):
        world.settle()
        before, address = forbidden_packets(), world.client.address(4)
        with steady_traffic([(world.remote, address, PORT)], ("tcp",), dialled=("tcp",), pause=0.1):
            for flags in (["--limit=policy_entries=1000"], []):
                restart([world.n1], *flags, wait=False)
                while not world.n1.is_ready():
                    assert world.n1.agent.poll() is None
                    assert outcome(world.remote, address, PORT, "udp", timeout=0.02) == "dropped"
        assert forbidden_packets() == before
    assert reached(world.remote, address).server == "client"
