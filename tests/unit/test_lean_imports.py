"""The agent loads only the parts of its libraries that it uses, and the rest still works."""

import subprocess
import sys

from tests.harness.checkout import CHECKOUT

AGENT = "import sys, control.agent.main, control.agent.startup.process, control.sources.api.source"


def printed_by(code):
    command = [sys.executable, "-c", f"{AGENT}\n{code}"]
    return subprocess.run(command, cwd=CHECKOUT, check=True, stdout=subprocess.PIPE, text=True).stdout.split()


def test_an_agent_in_a_pod_loads_no_library_for_kubeconfigs_and_no_other_netlink_family():
    unused = {"oauthlib", "pydantic", "requests", "kubernetes.dynamic", "pyroute2.ndb", "pyroute2.iwutil"}
    loaded = set(printed_by("print(*sys.modules)"))
    assert {"pyroute2.iproute.linux", "kubernetes.client.rest"} <= loaded
    assert not unused & loaded


def test_any_other_name_loads_the_whole_package():
    code = """
from pyroute2 import IPSet
from kubernetes.config import load_config
print(IPSet.__name__, load_config.__name__)
"""
    assert printed_by(code) == ["IPSet", "load_config"]
