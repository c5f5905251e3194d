import pytest

from tests.harness.lab.kubernetes import ControlPlane
from tests.harness.prerequisites import require_kubernetes


@pytest.fixture(scope="package")
def control_plane(in_sandbox, tmp_path_factory):
    require_kubernetes()
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as running:
        yield running
