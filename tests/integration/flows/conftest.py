import pytest

from control.agent.flows import hub


@pytest.fixture(autouse=True)
def log_at_once(monkeypatch):
    monkeypatch.setattr(hub, "_WAIT_FOR_NAMES_SECONDS", 0)
