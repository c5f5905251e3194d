import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from dataplane.errors import DataplaneError
from tests.harness.lab import binaries


@pytest.fixture
def path_folder(tmp_path, monkeypatch):
    """All of PATH, on a machine with nothing installed."""
    (folder := tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(binaries, "TOOLS", tmp_path / ".tools")
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    return folder


@pytest.fixture
def release(in_sandbox, path_folder, tmp_path):
    (folder := tmp_path / "release/arm64").mkdir(parents=True)
    for name in binaries.REQUIRED:
        (folder / name).write_text(name)
        (folder / f"{name}.sha256").write_text(hashlib.sha256(name.encode()).hexdigest())
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_downloads_only_what_is_not_on_path(release, path_folder):
    (path_folder / "kubectl").touch(0o755)
    binaries.install_missing(release[1])
    assert binaries.find("kubectl") == path_folder / "kubectl"
    assert binaries.find("kube-proxy").read_text() == "kube-proxy"
    assert {path.name for path in (binaries.TOOLS / "bin").iterdir()} == {*binaries.REQUIRED} - {"kubectl"}


def test_a_wrong_checksum_installs_nothing(release):
    folder, url = release
    (folder / "kube-apiserver").write_text("damaged")
    with pytest.raises(DataplaneError, match="kube-apiserver does not match its published checksum"):
        binaries.install_missing(url)
    assert list((binaries.TOOLS / "bin").iterdir()) == []


def test_a_failed_download_is_named(release):
    folder, url = release
    (folder / "kube-proxy").unlink()
    with pytest.raises(DataplaneError, match=r"cannot download .*kube-proxy: .*404"):
        binaries.install_missing(url)


def test_conda_comes_before_the_release_and_its_failure_is_named(release, path_folder):
    (path_folder / "micromamba").symlink_to("/bin/false")
    with pytest.raises(DataplaneError, match="micromamba failed"):
        binaries.install_missing(release[1])
