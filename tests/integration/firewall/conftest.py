import pytest

from control.lab.host import Host
from dataplane.kernel.netfilter.command import find_tool
from tests.harness.prerequisites import require


@pytest.fixture
def host(in_sandbox, tmp_path):
    """A namespace without rules, which the test is in."""
    host = Host("host", tmp_path / "namespace")
    with host.entered():
        yield host
    host.destroy()


@pytest.fixture(params=["nft", "legacy"])
def iptables(request, family):
    program = f"{'iptables' if family == 4 else 'ip6tables'}-{request.param}"
    require(find_tool(program), "the package iptables")
    return program
