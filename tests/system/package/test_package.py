"""The package as users get it: installed into a plain venv, away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.harness.checkout import CHECKOUT
from tests.harness.lab import binaries
from tests.harness.lab.made_up_cluster import MadeUpCluster
from tests.harness.lab.stand_in_api import StandInApi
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


def test_the_plugin_installs_and_runs_without_root_bcc_or_a_compiler(in_sandbox):
    require(WHEELHOUSE.is_dir(), "the dependencies' wheels: run `make .tools/wheelhouse`")
    with (
        TemporaryDirectory() as name,
        StandInApi(home := Path(name), MadeUpCluster(3, 6, 2).agents) as server,
    ):
        shutil.copytree(
            CHECKOUT, home / "source", ignore=shutil.ignore_patterns(".*", "dist", "dataplane-cni")
        )
        shutil.copytree(WHEELHOUSE, home / "wheels")
        run("chown", "-R", "nobody", home, cwd=home)

        def as_user(*command, check=True):
            # The distribution's Python, since another may lie in root's home. A venv hides its bcc.
            user = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")
            environment = (f"HOME={home}", f"PATH={home}/venv/bin", f"KUBECONFIG={server.kubeconfig}")
            done = subprocess.run(
                [*user, "env", "-i", *environment, *command], cwd=home, capture_output=True, text=True
            )
            assert not check or done.returncode == 0, done.stdout + done.stderr
            return done.stdout + done.stderr

        as_user("/usr/bin/python3", "-m", "venv", "venv")
        as_user("pip", "install", "--no-compile", "--no-index", "--find-links=wheels", "./source")
        shutil.copy(binaries.require("kubectl"), home / "venv/bin")
        assert "team-1/Deployment/service-1" in as_user("kubectl", "dataplane", "graph")
        assert list(home.glob("venv/lib/*/site-packages/control/dpctl/ui/static/vendor/cytoscape.*"))
        lacking = "from dataplane.cni.install import _shim; _shim()"
        assert "for lack of a C compiler" in as_user("python", "-c", lacking, check=False)
