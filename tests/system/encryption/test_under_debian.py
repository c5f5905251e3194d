"""The tests of in_guest/, under the 6.12 kernel of Debian 12's backports, which has WireGuard."""

import pytest

from tests.harness.vm.emulator import Guest

pytestmark = pytest.mark.guest

FOLDER = "tests/system/encryption/in_guest"
# Emulation leaves time for a sample: one cluster of both backends, one protocol for each family, and one kind
# of address from outside, since all take the same way between nodes.
LEFT_OUT = (
    "from-netlink",
    "ipv4-udp",
    "ipv6-tcp",
    "external-ip",
    "balancer",
    "checksums",
    "affinity",
    "closed_port",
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


@pytest.mark.parametrize("kernel", ["6.1", "6.12"])
def test_other_shapes_of_node_encrypt_too(in_sandbox, tmp_path, exhaustive, kernel):
    if not exhaustive:
        pytest.skip("it takes too long without --exhaustive")
    Guest(kernel, modules=("br_netfilter",)).run_tests([f"{FOLDER}/test_shapes.py"], tmp_path)
