"""The archive for a bug report."""

import json
import stat
import subprocess
import sys

import pytest

from control.dpctl.doctor.archive import without_url_users
from control.lab.traffic import eventually
from tests.harness.doctor import unpack
from tests.harness.world import query

pytestmark = pytest.mark.long

SECRET = "hunter2-planted"
FASTOPEN_KEY = "5ec2e75e-c2e75ec2-e75ec2e7-5ec2e75e"
RIVAL = {
    "name": "other",
    "plugins": [
        {
            "type": "calico",
            "etcd_endpoints": f"https://root:{SECRET}@etcd",
            "policy": {"type": "k8s", "k8s_auth_token": SECRET},
            "login": {"name": SECRET, SECRET: 1},
            "ipam": {"type": "infoblox", "pin": [SECRET]},
        }
    ],
}


def test_it_holds_every_part_and_no_secret(world, node, tmp_path, monkeypatch):
    planted = {
        "90-other.conflist": json.dumps(RIVAL),
        "91-broken.conf": f"token: {SECRET}",
        "calico-kubeconfig": f"token: {SECRET}",
    }
    for name, content in planted.items():
        (node.cni_conf_dir / name).write_text(content)
    node.set_sysctls({"ipv4/tcp_fastopen_key": FASTOPEN_KEY, "ipv6/conf/lo/router_solicitations": "7"})
    monkeypatch.setenv("API_TOKEN", SECRET)
    pod = next(pod for pod in world.lab.pods if pod.node is node)
    with pod.socket(4, 1) as connection:
        connection.settimeout(10)
        connection.connect_ex((world.third.address(4), 9))
    eventually(lambda: pod.address(4) in json.dumps(query(node, "recent-flows")), 30)

    answer = node.dpctl_json("dump", str(path := tmp_path / "node.tar.gz"))
    for name in planted:
        (node.cni_conf_dir / name).unlink()

    parts = unpack(path.read_bytes())
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(answer["unread"]) == list(json.loads(parts["unread.json"])) == ["cni/91-broken.conf"]
    assert [name for name, text in parts.items() if SECRET.encode() in text] == []
    assert FASTOPEN_KEY.encode() not in parts["sysctls.txt"]
    expected = {
        "routes-ipv4.txt": "10.244.3.0/24",
        "routes-ipv6.txt": "fd00:10:244:3::/64",
        "rules-ipv4.txt": "lookup main",
        "links.txt": "dptunnel",
        "addresses.txt": node.address(6),
        "neighbours.txt": pod.address(4),
        "sysctls.txt": "ipv6/conf/lo/router_solicitations = 7",
        "cni/10-dataplane.conflist": '"type": "dataplane"',
        "cni/90-other.conflist": '"type": "infoblox"',
        "cni-files.json": "calico-kubeconfig",
        "status.json": '"ready": true',
        "services.json": world.web.ips[6],
        "pods.json": pod.name,
        "nodes.json": "vxlan",
        "policies.json": pod.name,
        "doctor.json": '"findings": []',
        "flows.json": pod.address(4),
        **(
            {"tc-filters.txt": "dataplane:from_pod", "maps/frontends.json": world.web.ips[4]}
            if node is world.n1
            else {"nftables.txt": world.web.ips[4]}
        ),
    }
    assert [name for name, words in expected.items() if words not in parts[name].decode()] == []


def test_it_works_without_the_agent_and_to_standard_output(world):
    node = world.n1
    node.stop_agent()
    with node.entered():
        done = subprocess.run(
            [sys.executable, "-m", "control.dpctl.main", f"--state-dir={node.state_dir}", "dump", "-"],
            capture_output=True,
            check=True,
        )
    parts = unpack(done.stdout)
    assert "no agent answers" in json.loads(parts["unread.json"])["status.json"]
    assert world.client.address(4).encode() in parts["maps/pods.json"]
    assert b"10.244.2.0/24" in parts["routes-ipv4.txt"]
    assert b"status.json" in done.stderr


def test_it_never_writes_over_a_file_or_through_a_link(world, tmp_path):
    (kept := tmp_path / "kept").write_text("mine")
    (link := tmp_path / "link").symlink_to(tmp_path / "target")
    for path in (kept, link):
        done = world.n2.dpctl("dump", str(path))
        refusal = f"dpctl: {path} exists already: name another file, or - for standard output\n"
        assert (done.returncode, done.stderr) == (1, refusal)
    assert kept.read_text() == "mine"
    assert not link.exists()


def test_a_url_loses_its_user_and_password():
    line = b'"cannot reach https://admin:p@ss@10.0.0.1:6443/api: timed out"'
    assert without_url_users(line) == b'"cannot reach https://<removed>@10.0.0.1:6443/api: timed out"'
