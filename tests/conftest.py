"""As root, the whole test run moves into a lab sandbox, away from the machine's network."""

import os
import sys

import pytest

from control.lab import sandbox


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="Run every Service test beside kube-proxy, and compare with it on many seeds.",
    )


def pytest_configure(config):
    if os.geteuid() == 0 and not sandbox.is_inside():
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        command = sandbox.wrap([sys.executable, "-m", "pytest", *config.invocation_params.args])
        os.execvp(command[0], command)


@pytest.fixture(scope="session")
def in_sandbox():
    """For every test that touches the kernel's network."""
    from tests.prerequisites import require

    require(sandbox.is_inside(), "root, to make namespaces")
