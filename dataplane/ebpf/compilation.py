"""Running bcc, in a process of its own and without kernel headers."""

import json
import logging
import os
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path

from dataplane.ebpf.layout import parse_enums
from dataplane.ebpf.source import SOURCE_FOLDER, program_types
from dataplane.errors import DataplaneError

log = logging.getLogger(__name__)

_TIMEOUT = 900  # only against a hang: a starved or emulated node takes minutes
# LLVM frees small blocks by the million, and keeping them at hand saves a seventh of its time.
_MALLOC_TUNING = "glibc.malloc.tcache_count=60000"


def find_bcc_python() -> str:
    """An interpreter that has the distribution's bcc."""
    probe = "import importlib.machinery as m, importlib.util as u; p = u.find_spec('bcc')\n"
    probe += "exit(not m.PathFinder.find_spec('libbcc', p.submodule_search_locations))"
    for python in ("/usr/bin/python3", sys.executable):
        if (
            Path(python).exists()
            and not subprocess.run([python, "-I", "-c", probe], capture_output=True).returncode
        ):
            return python
    raise DataplaneError(
        "bcc is not installed: run `apt-get install python3-bpfcc linux-libc-dev` "
        "(PyPI's package of that name is something else)"
    )


def compile_and_pin(source: str, constants: Mapping[str, int | str], maps: Path, programs: Path) -> None:
    """The source knows the folder `maps` as PIN_FOLDER. Its programs are pinned in `programs`."""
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
