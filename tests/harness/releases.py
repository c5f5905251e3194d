"""Running the last release's agent, for tests of upgrades and rollbacks."""

import subprocess

from control.lab.host import run
from dataplane.cni.install import SHIM
from tests.harness.agents import restart
from tests.harness.checkout import CHECKOUT
from tests.harness.prerequisites import require
from tests.harness.world import World

LAST_RELEASE = "1d51d58"


def unpack_last_release(tree):
    """Put the last release's sources into the folder `tree`, and build its CNI plugin."""
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
    archive = subprocess.run([*git, "archive", LAST_RELEASE], capture_output=True)
    require(archive.returncode == 0, f"commit {LAST_RELEASE}: run `git fetch --unshallow`")
    subprocess.run(["tar", "--extract", "--directory", tree], input=archive.stdout, check=True)
    run("cc", "-Os", "-static", "-o", tree / SHIM.relative_to(CHECKOUT), tree / "dataplane/cni/shim.c")
    return tree


def running_from(tree):
    """A wrapper for the agent: `python -m` looks in the current folder first."""
    return ["env", f"--chdir={tree}"]


class ReleasedWorld(World):
    """A world whose agents start from the release in `tree`."""

    def __init__(self, tree, *arguments, **options):
        super().__init__(*arguments, **options)
        self._tree = tree

    def start(self):
        for node in self.nodes:
            node.agent_args.append(f"--flow-log={node.directory / 'flows'}")
        restart(self.nodes, wrapper=running_from(self._tree))
