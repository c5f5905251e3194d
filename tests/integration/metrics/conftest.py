import subprocess

import pytest

from tests.harness.lab import binaries
from tests.harness.prerequisites import require


@pytest.fixture(scope="session")
def promtool():
    require(found := binaries.find("promtool"), "promtool; scripts/install-prometheus gets it")

    def run(*arguments, stdin=""):
        done = subprocess.run([found, *arguments], input=stdin, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    return run
