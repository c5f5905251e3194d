"""Holding a child process still."""

import os
from contextlib import contextmanager
from signal import SIGCONT, SIGSTOP


@contextmanager
def paused(process):
    """No thread of the process runs during the block."""
    process.send_signal(SIGSTOP)
    try:
        # One thread takes the signal. While that one is held up in the kernel, the others run on.
        stopped = os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert stopped.si_code == os.CLD_STOPPED, f"{process.args} has ended"
        yield
    finally:
        process.send_signal(SIGCONT)
