import pytest

from control.lab.kubernetes import ControlPlane
from tests.prerequisites import require_kubernetes


@pytest.fixture(scope="package")
def control_plane(in_sandbox, tmp_path_factory):
    require_kubernetes()
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as running:
        yield running
