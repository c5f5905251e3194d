import os

import pytest


def require(present, what):
    """Skip on a developer's machine, but fail under CI, where a skip would hide a gap."""
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"needs {what}", pytrace=False)
    pytest.skip(f"needs {what}")
