"""Text on which a careless reader would never finish."""

import pytest

from control.agent.prepare_pod import kubelet_server
from control.model.objects import NetworkPolicy, PolicyMetadata
from control.model.policy.parsing import parse_policy
from control.sources.api.credentials import Credentials
from dataplane.errors import DataplaneError

MERGES = "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


def test_a_long_port_name_fails_its_policy_closed():
    spec = {"ingress": [{"ports": [{"port": "a" * 1_000_000 + "!"}]}]}
    (fault,) = parse_policy(NetworkPolicy(PolicyMetadata("long", "shop"), spec)).faults
    assert "neither a port's number nor its name" in fault


@pytest.mark.parametrize(("text", "cause"), [(MERGES, "aliases expand"), ("[" * 100_000, "nest")], ids=[0, 1])
def test_a_kubeconfig_is_read_within_limits(tmp_path, text, cause):
    (file := tmp_path / "config").write_text(text)
    assert kubelet_server(tmp_path.parents[-1], [file]) is None
    with pytest.raises(DataplaneError, match=cause):
        Credentials(file, None)
