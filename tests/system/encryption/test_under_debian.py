"""The tests of in_guest/, under the 6.12 kernel of Debian 12's backports, which has WireGuard."""

import pytest

from tests.harness.vm.emulator import Guest

pytestmark = pytest.mark.guest

FOLDER = "tests/system/encryption/in_guest"
# A node port, an external IP and a load balancer's address take the same way between nodes. Of the tests for
# each family and protocol, each cluster takes half.
LEFT_OUT = (
    "external-ip",
    "balancer",
    "ebpf-ipv4-udp",
    "ebpf-ipv6-tcp",
    "netlink-ipv4-tcp",
    "netlink-ipv6-udp",
)
SAMPLE = " and ".join(f"not {each}" for each in LEFT_OUT)


@pytest.fixture
def exhaustive(request):
    return ["--exhaustive"] * request.config.getoption("--exhaustive")


def test_a_cluster_goes_from_off_to_require_and_back(in_sandbox, tmp_path, exhaustive):
    Guest("6.12").run_tests([f"{FOLDER}/test_life_cycle.py", *exhaustive], tmp_path)


def test_the_traffic_suite_passes_and_many_peers_fit(in_sandbox, tmp_path, exhaustive):
    files = [f"{FOLDER}/test_traffic.py", f"{FOLDER}/test_many_peers.py"]
    Guest("6.12").run_tests([*files, *(exhaustive or ["-k", SAMPLE])], tmp_path)
