"""`capture`, as tcpdump reads it."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

from control.lab.traffic import ask, eventually
from tests.harness.prerequisites import require
from tests.harness.world import PORT


@pytest.fixture(autouse=True)
def tcpdump():
    require(shutil.which("tcpdump"), "tcpdump")


def packets_in(file, *arguments):
    with file.open("rb") as stream:  # tcpdump gives up root before it would open it
        done = subprocess.run(
            ["tcpdump", "-nr", "-", *arguments], stdin=stream, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@contextmanager
def capturing(process):
    with process:
        try:
            assert "capturing in" in process.stderr.readline()
            yield process
            assert process.wait(30) == 0, process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize("name", ["client", "remote"])
def test_both_directions_of_one_port_on_either_backend(world, plugin, family, name, tmp_path):
    pod, other, file = getattr(world, name), world.third, tmp_path / "pod.pcap"
    service = world.service(other)
    with capturing(
        plugin.start("capture", f"default/{name}", "--port=80", "--count=4", "-w", file)
    ) as capture:
        ask(pod, other.address(family), PORT)
        pod.run("ping", "-c1", other.address(family))
        for size in (100, 1000, 7):
            ask(pod, service.ips[family], 80, "udp", bytes(size))
        assert "wrote 4 packets" in capture.stderr.read()
    own, dialled = pod.address(family), service.ips[family]
    ends = [[end.rpartition(".")[0] for end in line.split()[2:5:2]] for line in packets_in(file)]
    assert ends == [[own, dialled], [dialled, own]] * 2
    assert packets_in(file, "greater 1000")[0].endswith("length 1000")
    assert file.stat().st_mode & 0o777 == 0o600


def test_it_ends_by_itself_and_writes_to_a_pipe(world, plugin, tmp_path):
    done = plugin.run(
        "capture", "-n", "default", "third", "--duration=300ms", "--port=1", "-w", "-", text=False
    )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (0, b"kubectl dataplane: wrote no packets")
    (file := tmp_path / "empty.pcap").write_bytes(done.stdout)
    assert packets_in(file) == []


@pytest.mark.parametrize("end", ["ctrl-c", "the pod goes"])
@pytest.mark.long
def test_dpctl_keeps_a_whole_file_whatever_ends_it(world, tmp_path, end):
    pod, file = world.pod(world.n1), tmp_path / "pod.pcap"
    command = [sys.executable, "-m", "control.dpctl.main", f"--state-dir={world.n1.state_dir}", "capture"]
    started = subprocess.Popen(
        [*command, f"default/{pod.name}", "-w", file], stderr=subprocess.PIPE, text=True
    )
    with capturing(started) as capture:
        ask(pod, world.remote.address(4), PORT, payload=bytes(200_000))
        eventually(lambda: file.stat().st_size > 400_000)
        capture.send_signal(signal.SIGINT) if end == "ctrl-c" else world.remove_pod(pod)
    assert (
        sum(int(line.rpartition("length ")[2].partition(":")[0]) for line in packets_in(file, "tcp"))
        > 390_000
    )


def test_what_cannot_be_captured_is_named_and_no_file_is_touched(world, plugin, tmp_path):
    (kept := tmp_path / "kept.pcap").write_text("earlier")
    for arguments, code, words in [
        (["default/nobody", "-w", tmp_path / "new.pcap"], 1, "knows no pod default/nobody"),
        (["default/client", "-w", kept], 1, "exists already"),
        (["client"], 2, "NAMESPACE/POD"),
        (["default/client", "--duration=2h"], 2, "--duration"),
    ]:
        done = plugin.run("capture", *arguments)
        assert (done.returncode, words in done.stderr) == (code, True), done.stderr
    assert (
        "runs on n2" in world.n1.dpctl("capture", "default/remote", "-w", str(tmp_path / "new.pcap")).stderr
    )
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.pcap", "earlier")]
