"""Both backends on Debian 12's kernel, whose verifier is far stricter than a recent one."""

import json

import pytest

from tests.harness.prerequisites import require
from tests.harness.vm.emulator import Guest
from tests.harness.vm.guest import VERIFIER_BUDGET

pytestmark = pytest.mark.guest

families = pytest.mark.parametrize("family", ["4", "6"])
protocols = pytest.mark.parametrize("protocol", ["tcp", "udp"])

# The checkout's shim is for this machine, so the guest mounts one of its own over it.
WITH_OWN_SHIM = """
set -e
mkdir /dev/shm/dataplane
cp -r dataplane/cni /dev/shm/dataplane
python3 -c 'import hatch_build, pathlib; hatch_build.compile_shim(["gcc"], pathlib.Path("/dev/shm"))'
mount --bind /dev/shm/dataplane/cni dataplane/cni
exec "$@"
"""

ARM64 = pytest.param("arm64", marks=pytest.mark.arm64)


@pytest.fixture(scope="module", params=["amd64", ARM64])
def seen(request, in_sandbox, tmp_path_factory):
    """What a small lab in the guest reported."""
    guest = Guest("6.1", request.param)
    wrapper = ["sh", "-c", WITH_OWN_SHIM, "sh"] if request.param == "arm64" else []
    require(guest.is_available(), guest.needs)
    command = guest.sandboxed("-m", "tests.harness.vm.guest")
    _, output, console = guest.run([*wrapper, *command], tmp_path_factory.mktemp("vm"))
    if not output:
        print(console)  # once, where the message is repeated for every test
        pytest.fail("the guest reported nothing; its console is in the first test's output", pytrace=False)
    return json.loads(output)


def test_the_ebpf_backend_runs_on_6_1(seen):
    assert seen["release"].startswith("6.1.")
    assert (seen["status"]["backend"], seen["status"]["ready"]) == ("ebpf", True)


def test_a_previous_flow_table_is_migrated(seen):
    assert "migrated the flows" in seen["log"]


def test_a_trace_asks_the_programs(seen):
    assert (seen["trace"]["verdict"], seen["trace"]["steps"][0]["hook"]) == ("forwarded", "from_pod")


def test_every_program_is_within_the_verifier_budget(seen):
    steps = {name: program["verifiedInstructions"] for name, program in seen["status"]["programs"].items()}
    print(f"Verifier steps on {seen['release']}: {steps}")
    assert steps.keys() >= {"from_pod", "trace"}
    assert all(0 < count <= VERIFIER_BUDGET for count in steps.values()), steps


@families
@protocols
@pytest.mark.parametrize("destination", ["pod", "service"])
def test_a_pod_on_another_node_sees_the_client(seen, destination, family, protocol):
    expected = {"server": "web-1", "source": seen["client"][family]}
    assert seen["exchanges"][f"{destination} {family} {protocol}"] == expected


@families
@protocols
def test_the_tunnel_leads_to_another_subnet(seen, family, protocol):
    assert {route["path"] for peer in seen["peers"] if peer["name"] == "n3" for route in peer["routes"]} == {
        "vxlan"
    }
    expected = {"server": "far", "source": seen["client"][family]}
    assert seen["exchanges"][f"tunnel {family} {protocol}"] == expected


@families
@protocols
def test_the_internet_sees_the_node(seen, family, protocol):
    expected = {"server": "outside", "source": seen["node"][family]}
    assert seen["exchanges"][f"internet {family} {protocol}"] == expected


@families
@protocols
@pytest.mark.parametrize("origin", ["outside", "n1"])
def test_a_node_port_leads_to_another_node(seen, origin, family, protocol):
    assert seen["status"]["xdp"]["links"] == ["eth0"]
    expected = {"server": "web-1", "source": seen["node"][family]}
    assert seen["exchanges"][f"{origin} {family} {protocol}"] == expected


@protocols
@pytest.mark.parametrize("node", ["n1", "n2", "n3"])
def test_a_node_port_answers_on_localhost(seen, node, protocol):
    assert seen["exchanges"][f"localhost {node} {protocol}"].get("server") == "web-1"


@pytest.mark.parametrize("seen", [ARM64], indirect=True)
def test_it_ran_on_arm64(seen):
    assert seen["machine"] == "aarch64"
