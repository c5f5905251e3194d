"""What holds where the WireGuard link cannot be had. tests/system/encryption has the tests with one."""

import socket
from contextlib import suppress
from signal import SIGKILL

import pytest

from control.lab.host import LabError
from control.lab.traffic import Connection, ask, eventually
from control.model.objects import KEY_ANNOTATION
from tests.harness.encryption import check_paths, leftovers, paths_between_nodes, send_marker, stored_node
from tests.harness.lab.api_lab import ApiLab
from tests.harness.prerequisites import require_kubernetes
from tests.harness.probes import SILENCE, trace
from tests.harness.wiretap import wiretap
from tests.harness.world import BACKENDS, PORT, World, query

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=BACKENDS)
def cluster(request, in_sandbox):
    """n1 is under test. n2 never encrypts, and n3 is behind the tunnel."""
    with World((request.param, "netlink", "netlink"), far_nodes=[3]) as world:
        world.cause = "this kernel has no WireGuard"
        with suppress(LabError):  # where it has, another program's link is in the way
            world.n1.ip(["link add trial type wireguard", "link delete trial", "link add dpwg type bridge"])
            world.cause = "is another program's"
        yield world


def restart(node, *flags):
    node.stop_agent()
    node.start_agent(*flags, wait=False)

    def has_looked():
        with suppress(Exception):
            return (
                query(node, "status")["synced"] and query(node, "nodes")[1]["routes"][0]["path"] != "missing"
            )

    eventually(has_looked, 60)


def test_prefer_goes_on_in_the_clear_and_says_so(cluster):
    restart(cluster.n1, "--encryption=prefer")
    cluster.n1.wait_until_ready()
    (problem,) = query(cluster.n1, "status")["problems"]
    assert "stays in the clear" in problem and cluster.cause in problem
    check_paths(paths_between_nodes(cluster, cluster.client, cluster.remote))


def test_require_is_not_ready_and_lets_nothing_out_or_in(cluster):
    n1, client, others = cluster.n1, cluster.client, (cluster.remote, cluster.third)
    leaving = [path for pod in others for path in paths_between_nodes(cluster, client, pod)]
    unknown = [
        (host, address, 9) for host in (client, n1) for address in ("10.244.77.2", "fd00:10:244:77::2")
    ]
    with wiretap(cluster.lab, [n1]) as clear:
        check_paths(leaving)
        send_marker(unknown)
    assert {address for _, address, _ in unknown} <= {destination for _, destination in clear}

    with cluster.client.socket(6, socket.SOCK_DGRAM) as in_pod, n1.socket(6, socket.SOCK_DGRAM) as on_node:
        for listener in (in_pod, on_node):
            listener.bind(("::", 7))
            listener.settimeout(SILENCE)
        arriving = [
            (sender, receiver.address(family), 7)
            for family in cluster.families
            for pod in others
            for sender, receiver in ((pod, client), (pod.node, client), (pod, n1))
            if (pod, receiver) != (cluster.third, n1)  # that is masqueraded, and looks like the node's own
        ]
        # These stay open, since eBPF sends a known flow's packets straight on.
        flows = [Connection(*path, "udp") for path in arriving]

        def arrivals():
            for flow in flows:
                with suppress(OSError):
                    flow.socket.send(b"in the clear")
            senders = []
            for listener in (in_pod, on_node):
                with suppress(TimeoutError):
                    while True:
                        senders.append(listener.recvfrom(100)[1][0])
            return senders

        def check_none_arrive():
            assert arrivals() == []
            return True

        assert len(arrivals()) == len(flows)
        restart(n1, "--encryption=require")
        eventually(lambda: "table" in leftovers(n1), 30)
        eventually(check_none_arrive)
        status = query(n1, "status")
        assert not status["ready"] and any(cluster.cause in line for line in status["problems"])
        assert trace(n1, "default/client", "default/remote", PORT)["verdict"] != "forwarded"

        n1.run("nft", "flush table inet dataplane_encryption")
        eventually(lambda: "fib saddr" in n1.run("nft", "list table inet dataplane_encryption"))
        n1.ip(["rule delete priority 218", "route flush table 217"])
        eventually(
            lambda: "lookup 218" in n1.run("ip", "rule") and n1.run("ip", "route", "show", "table", "217")
        )
        n1.ip(["rule add lookup main suppress_prefixlength 0 priority 100"])  # as wg-quick has
        eventually(lambda: "99:\tfrom 10.244.1.0/24 lookup 218" in n1.run("ip", "rule"))
        with wiretap(cluster.lab, [n1]) as clear:
            send_marker(leaving)
        assert clear == []
        n1.ip(["rule delete priority 100"])
        eventually(lambda: "218:" in n1.run("ip", "rule"))
        cluster.lab.delete(cluster.nodes[2].manifest())
        eventually(lambda: len(query(n1, "nodes")) == 2)
        n1.stop_agent(SIGKILL)
        with wiretap(cluster.lab, [n1]) as clear:
            to_n3 = cluster.nodes[2].addresses.values()
            send_marker([*(path for path in leaving if path[1] not in to_n3), *unknown])
            check_none_arrive()
        assert clear == []
        for flow in flows:
            flow.close()
    for family in cluster.families:
        for sender, receiver in ((client, cluster.neighbour), (client, cluster.outside), (n1, cluster.n2)):
            assert ask(sender, receiver.address(family), PORT).server == receiver.name
        assert ask(cluster.outside, n1.address(family), PORT).server == "n1"

    cluster.lab.apply(cluster.nodes[2].manifest())
    if "dpwg" in n1.run("ip", "link"):
        n1.ip(["link delete dpwg"])
    n1.start_agent()
    assert leftovers(n1) == []
    check_paths(leaving)


def test_a_key_that_is_not_in_use_is_withdrawn_from_the_node(in_sandbox):
    require_kubernetes()
    with ApiLab(1, agent_args=["--backend=netlink"], agents=False) as lab:
        (node,) = lab.nodes
        manifest = node.manifest()
        manifest["metadata"]["annotations"] = {KEY_ANNOTATION: "left over", "owner": "someone"}
        lab.apply(manifest)
        node.start_agent()
        eventually(lambda: stored_node(lab, node)["metadata"]["annotations"] == {"owner": "someone"})
