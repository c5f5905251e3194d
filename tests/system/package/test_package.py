"""The package as users get it: installed into a plain venv, away from the checkout."""

import os
import subprocess
import sys

import pytest

from tests.harness.checkout import CHECKOUT
from tests.harness.prerequisites import require

pytestmark = pytest.mark.long

WHEELHOUSE = CHECKOUT / ".tools" / "wheelhouse"


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": WHEELHOUSE.as_uri()}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(directory):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", CHECKOUT, cwd=directory)
    (built,) = directory.glob("dataplane_agent-*.whl")
    return built


def git_url(_directory):
    """The last commit, so a file that was never added is missed here."""
    require((CHECKOUT / ".git").exists(), "a git checkout")
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_package_runs_the_demo(in_sandbox, source, tmp_path):
    require(WHEELHOUSE.is_dir(), "the dependencies' wheels: run `make .tools/wheelhouse`")
    requirement = source(tmp_path)
    commands = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", commands.parent, cwd=tmp_path)
    run(commands / "pip", "install", "--no-compile", requirement, cwd=tmp_path)

    assert "--node-name" in run(commands / "dataplane-agent", "--help", cwd=tmp_path)
    assert "All traffic went as it should" in run(commands / "dpctl", "demo", cwd=tmp_path)
