"""As root, the whole test run moves into a lab sandbox, away from the machine's network."""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from control.lab import sandbox


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="Run every Service test beside kube-proxy, and compare with it on many seeds.",
    )
    parser.addoption("--fault-seed", type=int, default=1, help="Decides the faults of tests/faults.")
    parser.addoption("--fault-seconds", type=int, default=0, help="Begin rounds of faults for this long.")


def pytest_configure(config):
    # A shell's background jobs ignore Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.geteuid() == 0 and not sandbox.is_inside():
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        command = sandbox.wrap([sys.executable, "-m", "pytest", *config.invocation_params.args])
        os.execvp(command[0], command)


# Slow ones first, so that the workers finish together.
FIRST = ("kernel", "traffic")


def _group_of(item):
    """Tests of one group run on one worker."""
    folder = item.path.parent.name
    cluster = getattr(item, "callspec", None) and item.callspec.params.get("running_world")
    return f"traffic-{cluster or 'own'}" if folder == "traffic" else folder


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_group_of(item)))
    result = yield
    folders = {item: item.path.parent.name for item in items}
    items.sort(key=lambda item: FIRST.index(folders[item]) if folders[item] in FIRST else len(FIRST))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A failure shows what the lab's agents last said."""
    report = yield
    if report.failed and sandbox.is_inside():
        for log in sorted(Path("/run").glob("lab-*/*/agent.log")):
            with suppress(OSError):  # another worker's lab may go at any moment
                lines = log.read_text(errors="replace").splitlines()
                report.sections.append((str(log), "\n".join(lines[-40:])))
    return report


@pytest.fixture(scope="session")
def in_sandbox():
    """For every test that touches the kernel's network."""
    from tests.prerequisites import require

    require(sandbox.is_inside(), "root, to make namespaces")


@pytest.fixture(params=[4, 6], ids=["ipv4", "ipv6"])
def family(request):
    return request.param


@pytest.fixture(params=["tcp", "udp"])
def protocol(request):
    return request.param
