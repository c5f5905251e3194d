"""A pod that was told no --api-server: the kubelet's server first, then the Service."""

import json
from pathlib import Path

import pytest

from control.agent.prepare_pod import kubelet_server
from control.lab.traffic import eventually
from control.sources.api.source import ApiSource
from dataplane.state import Endpoint
from tests.harness.sources.api import QUICK
from tests.harness.sources.recorder import recording

NOWHERE = "https://127.0.0.1:1"
KUBECONFIG = """\
apiVersion: v1
kind: Config
current-context: own
contexts:
- {name: other, context: {cluster: other}}
- {name: own, context: {cluster: own}}
clusters:
- {name: other, cluster: {server: "https://192.0.2.9"}}
- name: own
  cluster:
    server: https://control-plane:6443
users:
- {name: own, user: {token: SECRET}}
"""


@pytest.mark.parametrize(
    "content",
    [KUBECONFIG.encode(), KUBECONFIG.replace("\n", "\r\n").encode("utf-8-sig"), KUBECONFIG.encode("utf-16")],
)
def test_the_current_context_names_the_server(tmp_path, content):
    (tmp_path / "kubelet.conf").write_bytes(content)
    assert kubelet_server(tmp_path, [Path("/absent"), Path("/kubelet.conf")]) == "https://control-plane:6443"


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[SECRET]",
        "token: 'SECRET",
        "\0",
        KUBECONFIG.replace("current-context: own", ""),
        json.dumps({"contexts": [7]}),
    ],
)
def test_another_file_is_named_and_passed_over_without_quoting_it(tmp_path, caplog, text):
    (tmp_path / "bad").write_text(text)
    (tmp_path / "folder").mkdir()
    assert kubelet_server(tmp_path, [Path("/bad"), Path("/folder")]) is None
    assert "/bad is not a kubeconfig" in caplog.text and "cannot read /folder" in caplog.text
    assert "SECRET" not in caplog.text


@pytest.fixture
def in_a_pod(control_plane, tmp_path, monkeypatch):
    (tmp_path / "token").write_text(control_plane.token)
    loader = "kubernetes.config.incluster_config"
    monkeypatch.setattr(f"{loader}.SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(f"{loader}.SERVICE_CERT_FILENAME", str(control_plane.certificate))

    def source(*, service, kubelet, flag=None):
        monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        monkeypatch.setenv("KUBERNETES_SERVICE_PORT", service.rpartition(":")[2])
        return recording(ApiSource(None, flag, QUICK, kubelet_server=kubelet))

    return source


@pytest.mark.parametrize("working", ["service", "kubelet", "flag"])
def test_one_address_that_works_is_enough(in_a_pod, control_plane, working):
    with in_a_pod(**{"service": NOWHERE, "kubelet": NOWHERE, working: control_plane.url}) as seen:
        eventually(lambda: seen.service("kubernetes"))
        seen.wait_until_healthy()


@pytest.mark.parametrize("kubelet", [None, NOWHERE, "not a URL"])
def test_without_one_the_setting_is_named(in_a_pod, kubelet):
    with in_a_pod(service=NOWHERE, kubelet=kubelet) as seen:
        seen.problem("--api-server")


@pytest.mark.parametrize(("host", "is_certified"), [("127.0.0.1", True), ("127.0.0.2", False)])
def test_a_spare_address_serves_only_with_a_certificate_for_the_url(control_plane, host, is_certified):
    source = ApiSource(control_plane.kubeconfig, f"https://{host}:1", QUICK)
    source.credentials.reachability.fallbacks = [Endpoint(control_plane.address, control_plane.port)]
    with recording(source) as seen:
        if is_certified:
            eventually(lambda: seen.service("kubernetes"))
        else:
            seen.problem("Connection refused")
