"""Running bcc, in a process of its own and without kernel headers."""

import errno
import json
import logging
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from dataplane.c_sources import SOURCE_FOLDER, program_types
from dataplane.errors import DataplaneError
from dataplane.layout import parse_enums

log = logging.getLogger(__name__)

OLDEST_BCC = "0.25"  # the first whose pinned maps take flags
OLDEST_BCC_PYTHON = "3.6"  # for compiler.py

_INTERPRETERS = ("/usr/bin/python3", sys.executable)
# Finds bcc without importing it, which would load LLVM. PyPI's unrelated `bcc` fails, as it has no libbcc.
_PROBE = """
import importlib.machinery, importlib.util, platform, runpy
folders = importlib.util.find_spec("bcc").submodule_search_locations
assert importlib.machinery.PathFinder.find_spec("libbcc", folders)
version = importlib.machinery.PathFinder.find_spec("version", folders)
print(platform.python_version(), runpy.run_path(version.origin).get("__version__") if version else "")
"""
_NO_BCC = (
    "bcc is not installed: run `apt-get install python3-bpfcc linux-libc-dev`, or "
    "`dnf install python3-bcc kernel-headers` (PyPI's package of that name is something else)"
)
# Kernels differ in how they word a missing helper.
_MISSING_HELPER = re.compile(
    r"^(?:invalid func|unknown func|program of this type cannot use helper) (\S+)", re.M
)
_UNKNOWN_MAP = re.compile(rf"^could not open bpf map: (\w+), error: {os.strerror(errno.EINVAL)}", re.M)
_TIMEOUT = 900  # only against a hang: a starved or emulated node takes minutes
# LLVM frees small blocks by the million, and keeping them at hand saves a seventh of its time.
_MALLOC_TUNING = "glibc.malloc.tcache_count=60000"


def find_bcc_python() -> str:
    """An interpreter that has the distribution's bcc, in a version that will do."""
    faults = []
    for python in filter(os.path.exists, _INTERPRETERS):
        probed = subprocess.run(
            [python, "-I", "-c", _PROBE], capture_output=True, text=True, errors="replace"
        )
        if not probed.returncode:
            python_version, _, bcc_version = probed.stdout.strip().partition(" ")
            if _is_older(bcc_version, OLDEST_BCC):
                faults.append(f"bcc {bcc_version} is too old: the programs need bcc {OLDEST_BCC} or later")
            elif _is_older(python_version, OLDEST_BCC_PYTHON):
                faults.append(f"{python} is too old: bcc needs Python {OLDEST_BCC_PYTHON} or later")
            else:
                return python
    raise DataplaneError(next(iter(faults), _NO_BCC))


def _is_older(version: str, oldest: str) -> bool:
    """Compares two versions. A build from git may have a hash for a version, and counts as new enough."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    return numbers is not None and [*map(int, numbers.groups())] < [*map(int, oldest.split("."))]


def compile_and_pin(source: str, constants: Mapping[str, int | str], maps: Path, programs: Path) -> None:
    """Compiles and loads `source`, and pins its programs in `programs`.

    The source knows the folder `maps` as PIN_FOLDER.
    """
    python = find_bcc_python()
    # By descriptor, so that the user's path never becomes C source.
    maps_descriptor = os.open(maps, os.O_RDONLY | os.O_DIRECTORY)
    job = {
        "source": source,
        "flags": _flags({**constants, "PIN_FOLDER": f'"/proc/self/fd/{maps_descriptor}"'}),
        "programs": program_types(source),
        "stages": [f"stage_{name}" for name in parse_enums(source).get("stage", [])],
        "folder": str(programs),
    }
    try:
        result = subprocess.run(
            [python, "-I", Path(__file__).with_name("compiler.py")],
            input=json.dumps(job),
            env={**os.environ, "BCC_KERNEL_SOURCE": str(SOURCE_FOLDER), "GLIBC_TUNABLES": _MALLOC_TUNING},
            pass_fds=[maps_descriptor],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        raise DataplaneError(f"bcc did not finish in {_TIMEOUT} s") from None
    finally:
        os.close(maps_descriptor)
    if result.returncode:
        log.error("the end of bcc's output:\n%s", "\n".join(result.stderr.splitlines()[-40:]))
        if helper := _MISSING_HELPER.search(result.stderr):
            raise DataplaneError(f"the kernel lacks the BPF helper {helper[1]}")
        if unknown := _UNKNOWN_MAP.search(result.stderr):
            raise DataplaneError(f"the kernel lacks the type or the flags of the BPF map {unknown[1]}")
        raise DataplaneError(f"bcc failed: {_cause(result.stderr) or f'exit code {result.returncode}'}")


def _flags(constants: dict[str, int | str]) -> list[str]:
    constants = {**constants, "HOST_PAGE_SIZE": os.sysconf("SC_PAGE_SIZE")}
    folders = ["/usr/include", f"/usr/include/{sysconfig.get_config_var('MULTIARCH')}"]
    return [
        *("-Xclang", "-disable-llvm-passes"),  # bcc optimises after clang, and once is a fifth quicker
        *(f"-D{name}={value}" for name, value in constants.items()),
        *(f"-idirafter{folder}" for folder in folders),
    ]


def _cause(output: str) -> str:
    """The compiler's first error, or else the last word of the kernel or of bcc."""
    lines = [line for line in output.splitlines() if line.strip()]
    errors = [line for line in lines if "error:" in line or line.startswith("could not open bpf map")]
    return next(iter(errors or lines[-1:]), "")
