"""The tests of in_guest/, under the 6.12 kernel of Debian 12's backports."""

import json
import sys

import pytest

from tests.harness.prerequisites import require
from tests.harness.vm.emulator import Guest

pytestmark = pytest.mark.guest

GUEST = Guest("6.12")


def test_netkit_bonds_vlans_wireguard_and_sctp_work_on_6_12(in_sandbox, tmp_path):
    GUEST.run_tests(["tests/system/kernel/in_guest"], tmp_path)


def test_the_traffic_suite_passes_on_netkit(in_sandbox, tmp_path, request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("it takes too long without --exhaustive")
    GUEST.run_tests(["tests/system/kernel/in_guest_exhaustive"], tmp_path)


def test_conntrack_gets_kube_proxy_s_size_and_never_a_smaller(tmp_path):
    """Only a machine's first namespace may set it, so this cannot be tried in the lab."""
    require(GUEST.is_available(), GUEST.needs)
    outcome = GUEST.run([sys.executable, "-m", "tests.harness.vm.conntrack_size"], tmp_path)
    assert outcome.status == 0, outcome.console
    assert json.loads(outcome.output) == {
        "loads conntrack": False,
        "raised": [131_072, 32_768],
        "restored": [4096, 4096],
        "larger": 1_000_000,
        "unlimited": 0,
    }
