"""Checks that the machine has what a test needs."""

import os
import shutil
from pathlib import Path

import pytest

from tests.harness.lab import binaries, kubernetes

REFERENCE_PLUGINS = Path("/usr/lib/cni")


def require(present, what):
    """Skip on a developer's machine, but fail under CI, where a skip would hide a gap."""
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")


def require_kubernetes(*more_programs):
    for program in (*kubernetes.PROGRAMS, *more_programs):
        require(binaries.find(program), program)


def require_reference_plugins():
    require((REFERENCE_PLUGINS / "ptp").exists(), "the package containernetworking-plugins")


def require_incumbent():
    """Require kube-proxy, and the plugins that network the pods beside it."""
    require_kubernetes("kube-proxy")
    require(shutil.which("iptables"), "iptables")
    require_reference_plugins()
