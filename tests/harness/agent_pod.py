"""An agent as the DaemonSet runs it, with a pod's folder."""

import subprocess
import sys
from contextlib import contextmanager

from control.defaults import PROBE_SOCKET
from control.lab.traffic import eventually
from tests.harness.agents import PATIENCE
from tests.harness.checkout import CHECKOUT

PROBE = CHECKOUT / "deploy/image/bin/probe"


class AgentPod:
    """One pod of the DaemonSet on a lab node. Two may run at once, as they do during a roll."""

    def __init__(self, node, folder):
        self._node, self._folder, self._log = node, folder, folder / "log"
        folder.mkdir()

    @contextmanager
    def running(self, *flags, wrapper=()):
        node = self._node
        command = [
            *wrapper,
            sys.executable,
            "-m",
            "control.agent.main",
            f"--node-name={node.name}",
            *node.folder_flags(),
        ]
        command += [*node.agent_args, f"--pod-dir={self._folder}", *flags]
        with node.entered(), self._log.open("wb") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            yield process
        finally:
            process.kill()
            process.wait()

    def log(self):
        return self._log.read_text()

    def wait_for(self, words, times=1):
        def check():
            log = self.log()
            assert log.count(words) == times, f"{words!r} is not {times} times in:\n{log[-4000:]}"
            return True

        eventually(check, PATIENCE)

    def complaint(self, path="/readyz"):
        done = subprocess.run([sys.executable, PROBE, self._folder / PROBE_SOCKET, path], capture_output=True)
        assert bool(done.returncode) == bool(done.stderr)
        return done.stderr.decode()
