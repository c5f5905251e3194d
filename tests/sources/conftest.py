import pytest

from control.lab import binaries
from control.lab.kubernetes import PROGRAMS, ControlPlane
from tests.prerequisites import require


@pytest.fixture(scope="package")
def control_plane(in_sandbox, tmp_path_factory):
    for program in PROGRAMS:
        require(binaries.find(program), program)
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as running:
        yield running
