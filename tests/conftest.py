"""How a test run is set up: its options, its sandbox, and how its tests are shared out among workers.

As root, the whole run moves into a lab sandbox, away from the machine's network.
"""

import os
import shlex
import signal
import sys
from collections import Counter
from contextlib import suppress
from itertools import chain
from pathlib import Path

import pytest

from control.lab import sandbox

pytest.register_assert_rewrite("tests.harness")
pytest_plugins = ["tests.harness.fixtures"]


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="Compare with kube-proxy in every Service test and on many seeds, and run every guest's tests.",
    )
    parser.addoption("--fault-seed", type=int, default=1, help="Decides the faults of tests/system/faults.")
    parser.addoption("--fault-seconds", type=int, default=0, help="Begin rounds of faults for this long.")


def pytest_configure(config):
    # A shell's background jobs ignore Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if os.geteuid() == 0 and not sandbox.is_inside():
        config.pluginmanager.getplugin("capturemanager").stop_global_capturing()
        command = sandbox.wrap([sys.executable, "-m", "pytest", *config.invocation_params.args])
        os.execvp(command[0], command)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(specs):
    """Each worker has a sandbox of its own, since some tests count a sandbox's processes or mounts."""
    if sandbox.is_inside():
        for spec in specs:
            spec.python = shlex.join(sandbox.wrap([sys.executable]))


# The groups that take longest come first, so that the workers finish together. Others follow in any order.
SLOWEST_FIRST = (
    *(
        "encryption",
        "kernel",
        "faults",
        "node",
        "shapes",
        "services",
        "nftables",
        "doctor",
        "upgrade",
        "traffic",
    ),
    *("plugin", "ui", "bench", "lab", "limits", "bpf", "policy", "secondary", "dns", "sources", "cni"),
)
# These folders are split among workers, by the parameter that decides which cluster a test needs.
SPLIT_BY = {"traffic": "running_world", "node": "backend", "shapes": "backend"}


def _feature_of(item):
    """The name of the test's folder. All unit tests count as one feature."""
    return "unit" if item.path.is_relative_to(Path(__file__).with_name("unit")) else item.path.parent.name


def _group_of(item):
    """Tests of one group run on one worker, so that the clusters that they share are built once."""
    feature = _feature_of(item)
    if item.get_closest_marker("guest"):  # each boots its own, but for those that read what one has `seen`
        return f"{feature}-{item.path.stem if 'seen' in item.fixturenames else item.name}"
    if feature not in SPLIT_BY:
        return feature
    cluster = getattr(item, "callspec", None) and item.callspec.params.get(SPLIT_BY[feature])
    return f"{feature}-{cluster or 'own'}"


def pytest_terminal_summary(terminalreporter):
    """Print how long each group took, which shows whether SLOWEST_FIRST is still in order."""
    seconds = Counter()
    for report in chain(*terminalreporter.stats.values()):
        if hasattr(report, "worker_id") and isinstance(report, pytest.TestReport):
            seconds[dict(report.user_properties).get("group")] += report.duration
    if seconds:
        groups = ", ".join(f"{group} {taken:.0f}" for group, taken in seconds.most_common())
        terminalreporter.write_line(f"Seconds by group: {groups}")


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group := _group_of(item)))
        item.user_properties.append(("group", group))
    result = yield
    ranks = {feature: rank for rank, feature in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: ranks.get(_feature_of(item), len(ranks)))
    return result


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A failure shows what the lab's agents last said."""
    report = yield
    if report.failed and sandbox.is_inside():
        for log in sorted(Path("/run").glob("lab-*/*/agent.log")):
            with suppress(OSError):  # a lab may be on its way out
                lines = log.read_text(errors="replace").splitlines()
                report.sections.append((str(log), "\n".join(lines[-40:])))
    return report
