"""Runs a command under a seccomp filter that answers one command of bpf(2) as a kernel without it does."""

import ctypes
import errno
import os
import platform
import struct
import sys

COMMANDS = {"MAP_CREATE": 0, "PROG_TEST_RUN": 10, "MAP_LOOKUP_BATCH": 24}
BPF_SYSCALL = {"x86_64": 321, "aarch64": 280}
LOAD, SKIP_UNLESS_EQUAL, RETURN = 0x20, 0x15, 0x06
FAIL, ALLOW = 0x00050000, 0x7FFF0000
PR_SET_SECCOMP, MODE_FILTER = 22, 2


def without_command(name):
    return (sys.executable, "-I", __file__, name)


def refuse(command):
    steps = [
        (LOAD, 0, 0, 0),  # the call's number
        (SKIP_UNLESS_EQUAL, 0, 3, BPF_SYSCALL[platform.machine()]),
        (LOAD, 0, 0, 16),  # its first argument
        (SKIP_UNLESS_EQUAL, 0, 1, command),
        (RETURN, 0, 0, FAIL | errno.EINVAL),
        (RETURN, 0, 0, ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, MODE_FILTER, program) == 0


if __name__ == "__main__":
    refuse(COMMANDS[sys.argv[1]])
    os.execvp(sys.argv[2], sys.argv[2:])
