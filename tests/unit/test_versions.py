"""The oldest Python and bcc, and what is said of older ones."""

import ast
import subprocess
import sys
import venv

import pytest
import tomllib
from packaging.requirements import Requirement

from dataplane.ebpf.load import compilation
from dataplane.errors import DataplaneError
from tests.harness.checkout import CHECKOUT

PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def test_a_python_that_pip_would_refuse_is_named_by_the_commands_too():
    oldest = PROJECT["requires-python"].removeprefix(">=")
    pretence = f"import sys; sys.version_info = (3, {int(oldest[2:]) - 1}, 9); import control.agent.main"
    done = subprocess.run([sys.executable, "-c", pretence], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith(f"dataplane-agent needs Python {oldest} or later")


def test_the_client_that_sends_no_token_is_excluded():
    (client,) = (each for each in map(Requirement, PROJECT["dependencies"]) if each.name == "kubernetes")
    assert list(client.specifier.filter(["35.0.0", "36.0.0", "36.0.1"])) == ["35.0.0", "36.0.1"]


def test_what_runs_under_bccs_interpreter_keeps_to_its_syntax():
    oldest = tuple(map(int, compilation.OLDEST_BCC_PYTHON.split(".")))
    for source in ((CHECKOUT / "dataplane/ebpf/load/compiler.py").read_text(), compilation._PROBE):
        ast.parse(source, feature_version=oldest)


def python_with_bcc(folder, version, modules=("__init__", "libbcc")):
    venv.create(folder, symlinks=True)
    package = next(folder.glob("lib/*/site-packages")) / "bcc"
    package.mkdir()
    for module in modules:
        (package / f"{module}.py").touch()
    (package / "version.py").write_text(f"__version__ = {version!r}")
    return str(folder / "bin/python")


@pytest.mark.parametrize("version", ["0.25.0", "0.100.0", "1.0.0", "EAD-HASH-NOTFOUND"])
def test_the_first_bcc_that_may_do_is_taken(tmp_path, monkeypatch, version):
    old, good = python_with_bcc(tmp_path / "old", "0.24.0"), python_with_bcc(tmp_path / "good", version)
    monkeypatch.setattr(compilation, "_INTERPRETERS", ("/missing", old, good))
    assert compilation.find_bcc_python() == good


def test_a_bcc_that_will_not_do_is_named(tmp_path, monkeypatch):
    def refusal(python):
        monkeypatch.setattr(compilation, "_INTERPRETERS", [python])
        with pytest.raises(DataplaneError) as raised:
            compilation.find_bcc_python()
        return str(raised.value)

    assert "bcc 0.9.0 is too old" in refusal(python_with_bcc(tmp_path / "old", "0.9.0"))
    assert "bcc is not installed" in refusal(python_with_bcc(tmp_path / "pypi", "0.1.10", ["__init__"]))
    monkeypatch.setattr(compilation, "OLDEST_BCC_PYTHON", "4.0")
    assert "needs Python 4.0" in refusal(python_with_bcc(tmp_path / "good", "0.26.0"))
