import pytest

from control.lab import sandbox
from dataplane.errors import DataplaneError
from tests.harness.lab.kubernetes import ControlPlane
from tests.harness.sources.recorder import eventually


def test_refuses_to_start_outside_the_sandbox(in_sandbox, tmp_path, monkeypatch):
    monkeypatch.setattr(sandbox, "is_inside", lambda: False)
    with pytest.raises(DataplaneError, match="only inside the lab's sandbox"), ControlPlane(tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []


def test_a_node_gets_pod_cidrs_of_both_families_unless_it_has_some(control_plane):
    bare = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "bare"}}
    given = bare | {"metadata": {"name": "given"}, "spec": {"podCIDRs": ["10.244.77.0/24"]}}
    control_plane.apply(given, bare)
    assigned = eventually(lambda: control_plane.get(bare)["spec"].get("podCIDRs"))
    assert [cidr.partition("/")[2] for cidr in assigned] == ["24", "64"]
    assert control_plane.get(given)["spec"]["podCIDRs"] == ["10.244.77.0/24"]


def test_a_refusal_carries_the_server_s_reason(control_plane):
    with pytest.raises(DataplaneError, match=r"spec\.ports: Required value"):
        control_plane.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "portless"}})
