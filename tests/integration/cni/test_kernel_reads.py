"""Reading links and routes in the states that are easy to misread."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from control.lab.host import Host
from control.lab.traffic import eventually
from dataplane.cni.previous_cni import PreviousPods
from dataplane.kernel import rtnl_read
from dataplane.kernel.rtnl_read import MAIN_TABLE
from tests.harness.agents import PATIENCE


@pytest.fixture
def host(in_sandbox, tmp_path):
    host = Host("node", tmp_path / "node")
    yield host
    host.destroy()


def test_a_link_whose_other_end_is_in_an_ending_namespace(host, tmp_path):
    """That state lasts from the namespace's last user until the kernel has removed its links."""

    def sees_one_end():
        pod, has_seen, began = Host("pod", tmp_path / "pod"), False, time.monotonic()
        host.ip([f"link add near type veth peer far netns {pod.namespace}"])
        with host.entered(), ThreadPoolExecutor(1) as pool:
            pool.submit(pod.destroy)
            while links := [link for link in rtnl_read.links().values() if link.name == "near"]:
                assert time.monotonic() < began + PATIENCE, "the namespace does not end"
                has_seen |= rtnl_read.peer_mac(links[0]) is None and links[0].peer_netns is None
                PreviousPods().scan(())
        return has_seen

    eventually(sees_one_end, PATIENCE)


def test_the_highest_metric_is_not_read_as_negative(host):
    host.ip([f"route add 192.0.2.0/24 dev lo metric {2**32 - 1}"])
    with host.entered():
        (route,) = rtnl_read.routes(lambda length, table, protocol: table == MAIN_TABLE)
    assert route.metric == 2**32 - 1
