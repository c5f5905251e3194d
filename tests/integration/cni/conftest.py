import shutil
import tempfile
from pathlib import Path

import pytest

from tests.harness.cni.node import CniNode
from tests.harness.prerequisites import REFERENCE_PLUGINS, require, require_reference_plugins


@pytest.fixture
def node(in_sandbox):
    require(shutil.which("ping"), "ping")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are too long for a socket
        made = CniNode(Path(folder))
        yield made
        made.close()


@pytest.fixture
def reference_plugins():
    require_reference_plugins()
    return REFERENCE_PLUGINS
