import pytest

from tests.harness.browser import chromium


@pytest.fixture(scope="package")
def page(in_sandbox):
    with chromium() as opened:
        yield opened
