"""Tests that take a `setting` (a backend and a stage) run in an order that builds each cluster once."""

from pathlib import Path

import pytest

from tests.harness.prerequisites import require_incumbent
from tests.harness.services.worlds import Stage, Worlds


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def setting_of(item):
        return item.callspec.params.get("setting") if hasattr(item, "callspec") else None

    def rank(item):
        backend, stage = setting_of(item)
        return backend or "", list(Stage).index(stage)

    def is_wanted(item):
        is_quick = getattr(item.module, "is_quick", lambda *_: True)
        return config.getoption("exhaustive") or is_quick(item, setting_of(item)[1])

    ours = [item for item in items if item.path.parent == Path(__file__).parent and setting_of(item)]
    config.hook.pytest_deselected(items=[item for item in ours if not is_wanted(item)])
    staged = set(ours)
    items[:] = [item for item in items if item not in staged] + sorted(filter(is_wanted, ours), key=rank)


@pytest.fixture(scope="session")
def worlds(in_sandbox):
    require_incumbent()
    with Worlds() as kept:
        yield kept


@pytest.fixture
def world(worlds, setting, request):
    found = worlds.get(*setting)
    found.begin_test((request.function, setting))
    return found
