import pytest

from control.agent.flows import dispatch


@pytest.fixture(autouse=True)
def log_at_once(monkeypatch):
    monkeypatch.setattr(dispatch, "_WAIT_FOR_NAMES_SECONDS", 0)
