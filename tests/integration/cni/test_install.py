import json
import os
import subprocess
from pathlib import Path

import pytest

from dataplane.cni.install import CONFLIST_NAME, SHIM, install_plugin, write_conflist
from dataplane.errors import DataplaneError

STATE_DIR = Path("/run/dataplane")
CAPABILITIES = {"portMappings": True, "bandwidth": True}
OURS = {"type": "dataplane", "stateDir": "/run/dataplane", "capabilities": CAPABILITIES}


def inodes(folder):
    return {path.name: path.stat().st_ino for path in folder.iterdir()}


def test_plugin_is_installed_once_and_repaired(tmp_path):
    folder = tmp_path / "cni" / "bin"
    assert install_plugin(folder)
    before = inodes(folder)
    assert set(before) == {"dataplane", "loopback"}
    assert not install_plugin(folder) and inodes(folder) == before

    (folder / "loopback").unlink()
    (folder / "dataplane").chmod(0o644)
    assert install_plugin(folder)
    assert all(os.access(folder / name, os.X_OK) for name in before)


def test_older_copies_are_upgraded_while_they_run(tmp_path):
    for name in ("dataplane", "loopback"):
        (tmp_path / name).write_bytes(SHIM.read_bytes() + b"older")
        (tmp_path / name).chmod(0o755)
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"CNI_COMMAND": "VERSION"}}
    with subprocess.Popen([tmp_path / "dataplane"], **options) as running:
        assert install_plugin(tmp_path)
        assert b"supportedVersions" in running.communicate()[0]
    assert (tmp_path / "dataplane").read_bytes() == (tmp_path / "loopback").read_bytes() == SHIM.read_bytes()


def test_foreign_loopback_stays(tmp_path):
    loopback = tmp_path / "loopback"
    install_plugin(tmp_path)
    loopback.write_text("theirs")
    assert not install_plugin(tmp_path) and loopback.read_text() == "theirs"
    loopback.unlink()
    loopback.symlink_to("/only/the/node/sees/this")
    assert not install_plugin(tmp_path) and loopback.is_symlink()


def test_conflist_is_written_once(tmp_path):
    folder = tmp_path / "net.d"
    assert write_conflist(folder, STATE_DIR)
    assert json.loads((folder / CONFLIST_NAME).read_text()) == {
        "cniVersion": "0.4.0",
        "cniVersions": ["0.4.0", "1.0.0", "1.1.0"],
        "name": "dataplane",
        "plugins": [OURS],
    }
    before = inodes(folder)
    assert not write_conflist(folder, STATE_DIR) and inodes(folder) == before


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([{**OURS, "stateDir": "/old", "agentWaitSeconds": 9}], {**OURS, "agentWaitSeconds": 9}),
        ([], OURS),
        ([{"type": "dataplane"}], OURS),
        ([{**OURS, "capabilities": []}], OURS),
        (
            [{**OURS, "capabilities": {"bandwidth": False}}],
            {**OURS, "capabilities": {**CAPABILITIES, "bandwidth": False}},
        ),
    ],
)
def test_only_our_entry_changes(tmp_path, found, expected):
    chained = {"type": "istio-cni", "kubernetes": {"exclude_namespaces": ["kube-system"]}}
    rest = {"cniVersion": "0.3.1", "name": "mine", "disableCheck": True}
    file = tmp_path / CONFLIST_NAME
    file.write_text(json.dumps({**rest, "plugins": [*found, chained]}))
    assert write_conflist(tmp_path, STATE_DIR)
    assert json.loads(file.read_text()) == {**rest, "plugins": [expected, chained]}


@pytest.mark.parametrize("content", [b"", b"\xff\xff", b"[]", b'{"name": "x", "plugins": [1]}'])
def test_conflist_that_no_runtime_could_use_is_replaced(tmp_path, content, caplog):
    (tmp_path / CONFLIST_NAME).write_bytes(content)
    assert write_conflist(tmp_path, STATE_DIR)
    assert json.loads((tmp_path / CONFLIST_NAME).read_text())["plugins"] == [OURS]
    assert "replacing" in caplog.text


def test_unusable_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DataplaneError, match="file: Not a directory"):
        install_plugin(tmp_path / "file")
    with pytest.raises(DataplaneError, match="conflist: Not a directory"):
        write_conflist(tmp_path / "file", STATE_DIR)
