"""`dpctl demo` and `dpctl lab`, run as a user runs them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from control.dpctl import lab as commands
from control.lab import demo, objects
from control.lab.host import LabError
from control.lab.process import ProcessIdentity
from control.lab.traffic import eventually

DPCTL = (sys.executable, "-m", "control.dpctl.main")
FETCH = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1], timeout=2)
connection.request("GET", "/")
print(connection.getresponse().read().decode())
"""


def dpctl_lab(directory, *arguments):
    return subprocess.run([*DPCTL, "lab", f"--dir={directory}", *arguments], capture_output=True, text=True)


def fetch(directory, host, address):
    return dpctl_lab(directory, "exec", host, "--", sys.executable, "-c", FETCH, address).stdout.strip()


@pytest.fixture
def processes(monkeypatch):
    """Lists the running processes that descend from this test, which they show by their environment."""
    monkeypatch.setenv("STARTED_BY_TEST", mark := uuid.uuid4().hex)

    def is_marked(process):
        with suppress(OSError):  # it has just ended
            return mark.encode() in (process / "environ").read_bytes()

    return lambda: list(filter(is_marked, Path("/proc").glob("[0-9]*")))


@pytest.fixture(scope="module")
def lab_dir(in_sandbox, tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    up = dpctl_lab(directory, "up", "--routing", "vxlan")
    assert up.returncode == 0, up.stderr
    assert f"dpctl lab --dir {directory} down" in up.stdout
    assert str(directory / "manifests") in up.stdout
    yield directory
    dpctl_lab(directory, "down")


def test_the_demo_shows_traffic_and_dpctl_and_leaves_nothing(in_sandbox, processes):
    done = subprocess.run([*DPCTL, "demo"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for seen in (
        "web-1 saw 10.244.1.",
        "web-1 saw fd00:10:244:1:",
        "outside saw 192.168.77.11",
        "web-2 answ",
    ):
        assert seen in done.stdout
    assert "10.96.0.80" in done.stdout.partition("$ dpctl services")[2]
    assert "No faults found" in done.stdout.partition("$ dpctl doctor")[2]
    assert done.stdout.partition("$ dpctl flows --denied")[2].count("admit-nobody") >= 2
    assert processes() == []


@pytest.mark.long
def test_the_demo_fails_when_traffic_is_not_as_it_says(in_sandbox, monkeypatch):
    unmasqueraded = demo.Lab(agent_args=["--masquerade=none"], agents=False)
    monkeypatch.setattr(demo, "Lab", lambda **_: unmasqueraded)
    with pytest.raises(LabError, match=r"client -> TCP 203\.0\.113\.10"):
        demo.run_demo()


@pytest.mark.long
@pytest.mark.parametrize(("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_an_interrupted_demo_leaves_nothing(in_sandbox, processes, send, number):
    with subprocess.Popen(
        [*DPCTL, "demo"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as running:
        assert any(line.startswith("Pods") for line in running.stdout)
        assert len(processes()) > 3  # the agents too
        send(running.pid, number)
        output, errors = running.communicate()
    assert running.returncode != 0
    assert "All traffic went as it should" not in output
    assert "Traceback" not in errors
    eventually(lambda: not processes())


@pytest.mark.long
def test_exec_runs_on_pods_nodes_and_outside(lab_dir):
    assert " saw 10.244.1." in fetch(lab_dir, "client", "10.96.0.80")
    assert fetch(lab_dir, "client", "[2001:db8::10]:8080") == "outside saw fd00:77::11"
    assert "203.0.113.10" in dpctl_lab(lab_dir, "exec", "outside", "--", "ip", "address").stdout
    status = dpctl_lab(lab_dir, "exec", "n2", "--", "dpctl", "status", "-o", "json")
    assert json.loads(status.stdout)["node"] == "n2"


@pytest.mark.long
def test_dpctl_on_a_node_finds_its_cni_files_and_not_the_machines(lab_dir):
    listed = dpctl_lab(lab_dir, "exec", "n1", "--", "dpctl", "uninstall", "--dry-run", "-o", "json")
    files = [Path(item["name"]) for item in json.loads(listed.stdout)["items"] if item["kind"] == "file"]
    assert {"10-dataplane.conflist", "dataplane"} <= {file.name for file in files}
    assert all("n1" in file.parts for file in files)


@pytest.mark.long
def test_exec_keeps_the_folder_and_the_exit_code(lab_dir):
    done = dpctl_lab(lab_dir, "exec", "web-1", "--", "sh", "-c", "pwd -P; exit 7")
    assert (done.stdout.strip(), done.returncode) == (str(Path.cwd()), 7)


@pytest.mark.long
def test_a_manifest_added_by_hand_takes_effect(lab_dir):
    ports = objects.tcp_and_udp(80, targetPort=8080)
    service = objects.service("mine", ["10.96.0.99"], ports, selector={"app": "web"})
    (lab_dir / "manifests" / "mine.yaml").write_text(yaml.safe_dump(service))
    eventually(lambda: fetch(lab_dir, "client", "10.96.0.99").startswith("web-"), timeout=30)


@pytest.mark.long
def test_the_agents_get_the_flags_of_up(lab_dir):
    assert "vxlan" in dpctl_lab(lab_dir, "exec", "n1", "--", "dpctl", "nodes").stdout


@pytest.mark.parametrize(
    ("flag", "cause"), [("--backend=bpf", "'bpf' is not one of"), ("--mut=9000", "--mut")]
)
def test_a_wrong_agent_flag_is_refused_before_anything_is_built(tmp_path, flag, cause):
    done = dpctl_lab(tmp_path / "lab", "up", flag)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert cause in done.stderr


@pytest.mark.long
def test_a_second_up_and_an_unknown_host_are_refused(lab_dir):
    assert "up already" in dpctl_lab(lab_dir, "up").stderr
    assert "only n1, n2, n3, client" in dpctl_lab(lab_dir, "exec", "n9", "--", "true").stderr


@pytest.mark.long
def test_up_replaces_a_stale_record_and_down_leaves_nothing(in_sandbox, processes, tmp_path):
    directory = tmp_path / "lab"
    (directory / "manifests").mkdir(parents=True)
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        stale = ProcessIdentity.of(bystander.pid)._replace(boot_id="an earlier boot")
        (directory / "process.json").write_text(json.dumps(stale))
        assert dpctl_lab(directory, "up").returncode == 0
        assert len(processes()) > 3
        assert dpctl_lab(directory, "down").stdout == "The lab is gone.\n"
        assert bystander.poll() is None
    assert not directory.exists()
    eventually(lambda: not processes())
    assert dpctl_lab(directory, "down").stdout == "No lab is up.\n"
    assert "dpctl lab up" in dpctl_lab(directory, "exec", "n1", "--", "true").stderr


@pytest.mark.long
def test_a_folder_with_other_files_is_left_alone(in_sandbox, tmp_path):
    (tmp_path / "manifests").mkdir()
    assert "not the lab's" in dpctl_lab(tmp_path, "up").stderr
    dpctl_lab(tmp_path, "down")
    assert (tmp_path / "manifests").exists()


@pytest.mark.long
@pytest.mark.parametrize("arguments", [["up"], ["exec", "n1", "true"], ["down"]])
def test_without_root_it_says_so(monkeypatch, tmp_path, arguments):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    with pytest.raises(LabError, match=r"needs root.*sudo"):
        CliRunner().invoke(commands.lab, [f"--dir={tmp_path}", *arguments], catch_exceptions=False)


@pytest.mark.long
def test_a_missing_program_is_named_with_its_package(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(shutil, "which", lambda program: program != "ip")
    with pytest.raises(LabError, match="apt-get install iproute2"):
        CliRunner().invoke(commands.demo, catch_exceptions=False)
