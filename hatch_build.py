"""Compiles the CNI shim whenever a wheel is built, an editable one included."""

import os
import shlex
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SOURCE = "dataplane/cni/shim.c"
BINARY = "dataplane/cni/dataplane-cni"
# Static, because it runs on the node, whose C library is not the agent's.
FLAGS = ["-std=gnu11", "-Os", "-Wall", "-Wextra", "-static", "-s", "-Wl,--gc-sections"]
ADVICE = "On Debian or Ubuntu: apt-get install gcc libc6-dev. On Fedora: dnf install gcc glibc-static."


def compile_shim(root: Path) -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(compiler[0]):
        raise SystemExit(f"The CNI plugin needs a C compiler, and {compiler[0]!r} was not found. {ADVICE}")
    # An agent may be running from this checkout, and must never copy half a binary.
    draft = root / f"{BINARY}.{os.getpid()}"
    if subprocess.run([*compiler, *FLAGS, "-o", draft, root / SOURCE]).returncode != 0:
        raise SystemExit(f"{SOURCE} did not compile. It needs a static C library. {ADVICE}")
    draft.replace(root / BINARY)


class ShimBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compile_shim(Path(self.root))
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["artifacts"].append(f"/{BINARY}")  # git ignores it, and so would hatch
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform}"
