"""Compiles the CNI shim whenever a wheel is built, an editable one included.

A machine that cannot build static Linux programs gets a wheel without it. That is all that a laptop needs for
the kubectl plugin, and an agent that lacks the shim says so.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "dataplane/cni/shim.c"
BINARY = "dataplane/cni/dataplane-cni"
# Static, because it runs on the node, whose C library is not the agent's.
FLAGS = ["-std=gnu11", "-Os", "-Wall", "-Wextra", "-static", "-s", "-Wl,--gc-sections"]


def can_build_static(compiler: list[str]) -> bool:
    if sys.platform != "linux" or not shutil.which(compiler[0]):
        return False
    with TemporaryDirectory() as folder:
        command = [*compiler, "-static", "-xc", "-o", f"{folder}/trial", "-"]
        trial = b"#include <stdio.h>\nint main(void) { return 0; }"
        return subprocess.run(command, input=trial, capture_output=True).returncode == 0


def compile_shim(compiler: list[str], root: Path) -> None:
    # An agent may be running from this checkout, and must never copy half a binary.
    draft = root / f"{BINARY}.{os.getpid()}"
    if subprocess.run([*compiler, *FLAGS, "-o", draft, root / SOURCE]).returncode != 0:
        raise SystemExit(f"{SOURCE} did not compile.")
    draft.replace(root / BINARY)


class ShimBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = shlex.split(os.environ.get("CC") or "cc")
        if not can_build_static(compiler):
            self.app.display_warning("No C compiler with a static C library: this build cannot run an agent.")
            return
        compile_shim(compiler, Path(self.root))
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(f"/{BINARY}")  # git ignores it, and so would hatch
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform}"
