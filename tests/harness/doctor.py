"""Calling the doctor on a lab node, without starting a process."""

import tarfile
from contextlib import contextmanager
from io import BytesIO
from unittest.mock import patch

from control.dpctl.doctor.checks import drift
from control.dpctl.doctor.context import connect
from control.dpctl.doctor.run import CHECKS, run_checks
from tests.harness.freezing import paused


def report(node, *checks, peers=()):
    with node.entered():
        return run_checks(connect(node.state_dir, node.cni_conf_dir, peers), checks or CHECKS)


def findings(node, *checks, **options):
    return report(node, *checks, **options)["findings"]


def problems(node, *checks, **options):
    return [finding["problem"] for finding in findings(node, *checks, **options)]


def mend(node, check):
    """Run the commands that the doctor gives, and see its findings go."""
    found = findings(node, check)
    assert found
    for finding in found:
        node.run("bash", "-o", "pipefail", "-c", finding["command"])
    assert findings(node, check) == []


@contextmanager
def frozen(node):
    """Freeze the agent, so that it cannot repair. Yield a function that runs checks on its last snapshot."""
    with node.entered():
        context = connect(node.state_dir)

    def look(*checks):
        with node.entered(), patch.object(drift, "connect", return_value=context):
            return [finding["problem"] for finding in run_checks(context, checks)["findings"]]

    with paused(node.agent):
        yield look


def unpack(content):
    with tarfile.open(fileobj=BytesIO(content)) as archive:
        return {member.name.partition("/")[2]: archive.extractfile(member).read() for member in archive}
