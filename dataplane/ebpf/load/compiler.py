"""Compiles, loads and pins the programs, then exits.

A script of its own: bcc never gives its memory back, LLVM can end the process, and the interpreter
that has bcc is seldom the agent's. So it imports only the standard library and bcc,
and keeps to Python 3.6.
"""

import ctypes
import json
import os
import signal
import sys

from bcc import BPF
from bcc.libbcc import lib

_PR_SET_PDEATHSIG = 1


def pin(descriptor: int, path: str) -> None:
    if lib.bpf_obj_pin(descriptor, os.fsencode(path)) != 0:
        sys.exit(f"cannot pin {path}: {os.strerror(ctypes.get_errno())}")


def main() -> None:
    # Left behind by a killed agent, it would pin into the folder that the next one is filling.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    job = json.load(sys.stdin)
    module = BPF(text=job["source"].encode(), cflags=job["flags"], allow_rlimit=False)
    programs = {name: module.load_func(name, getattr(BPF, kind)) for name, kind in job["programs"].items()}
    if job["stages"]:
        stages = module["stages"]
        for index, name in enumerate(job["stages"]):
            if name in programs:
                stages[ctypes.c_int(index)] = programs[name]
        # The kernel empties a program array once no pin or descriptor holds it.
        pin(stages.map_fd, f"{job['folder']}/stages")
        for holder in ("previous_index", "previous_extra_index"):
            pin(module[holder].map_fd, f"{job['folder']}/{holder}")
    for name, program in programs.items():
        pin(program.fd, f"{job['folder']}/{name}")


if __name__ == "__main__":
    try:
        main()
    except Exception as error:  # bcc raises no finer class
        sys.exit(str(error))
    os._exit(0)  # taking LLVM apart would only keep the agent waiting
