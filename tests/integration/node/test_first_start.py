"""The compile of a first start holds up nothing else, and does not outlive its agent."""

import os
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

import pytest

from control.lab import objects
from control.lab.cluster import Lab
from control.lab.traffic import eventually
from tests.harness.agents import PATIENCE, OtherRelease, problem

pytestmark = pytest.mark.long


def compilers():
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            found += [process.name] * (b"compiler.py" in (process / "cmdline").read_bytes())
    return found


def test_the_cluster_is_read_during_the_compile_which_ends_with_its_agent(in_sandbox, tmp_path):
    os.mkfifo(never_written := tmp_path / "stall.h")
    with Lab(nodes=1, agents=False) as lab:
        (node,) = lab.nodes
        lab.apply(*(objects.service(name, ["10.96.0.80"], [80]) for name in ("first", "second")))
        release = OtherRelease(node, tmp_path)
        release.append(f"#include <{never_written}>")
        node.start_agent(wrapper=release.wrapper, wait=False)
        eventually(compilers, PATIENCE)
        problem(node, "goes to default/first, and not to default/second")
        node.stop_agent(SIGKILL)
        eventually(lambda: not compilers())
        node.start_agent()
