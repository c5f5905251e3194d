"""When the node counts as stalled, and what load balancers then hear."""

import json
import os
import subprocess
import time

import pytest

from control.agent.health.answers import node_answer, service_answer
from control.agent.health.progress import STALL_SECONDS, Progress
from control.agent.health.report import HealthReport, ReportFile
from control.defaults import HEALTH_FILE


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


def test_silence_is_no_stall(clock):
    progress = Progress(clock)
    progress.awaiting(lambda: None)()
    clock.now += 100 * STALL_SECONDS
    assert not progress.is_stalled


def test_a_change_stalls_from_when_it_arrived_until_it_is_done(clock):
    progress, during = Progress(clock), []
    first = progress.awaiting(lambda: during.append(progress.is_stalled))
    clock.now += STALL_SECONDS - 1
    progress.awaiting(lambda: None)
    assert not progress.is_stalled
    clock.now += 1
    first()
    assert during == [True] and not progress.is_stalled
    clock.now += STALL_SECONDS - 1
    assert progress.is_stalled


def test_work_that_keeps_failing_stalls_though_changes_get_through(clock):
    progress = Progress(clock)
    for _ in range(4):
        assert not progress.is_stalled
        progress.undone("set up the node's network")
        progress.awaiting(lambda: None)()
        clock.now += STALL_SECONDS / 4
    assert progress.is_stalled
    progress.done("set up the node's network")
    assert not progress.is_stalled


@pytest.mark.parametrize(
    ("stalled", "leaving", "healthz", "livez", "service"),
    [(False, False, 200, 200, 200), (False, True, 503, 200, 200), (True, False, 503, 503, 503)],
)
def test_statuses(stalled, leaving, healthz, livez, service):
    report = HealthReport(is_stalled=stalled, is_leaving=leaving)
    answers = [node_answer(path, report, 0) for path in ("/healthz", "/livez", "/")]
    assert [answer.status for answer in answers] == [healthz, livez, 404]
    body = json.loads(answers[0].body)
    assert (body["healthy"], body["nodeEligible"]) == (not stalled, not leaving)
    answer = service_answer("shop/web", 2, report)
    assert (answer.status, json.loads(answer.body)["serviceProxyHealthy"]) == (service, not stalled)


def test_a_report_that_nobody_vouches_for_stalls_and_one_from_before_the_boot_is_void(tmp_path):
    def read_at_age(seconds):
        os.utime(tmp_path / HEALTH_FILE, (time.time() - seconds,) * 2)
        found = ReportFile(tmp_path).read()
        return found and found[0]

    file = ReportFile(tmp_path)
    file.keep(HealthReport(is_leaving=True))
    assert read_at_age(0) == HealthReport(is_leaving=True)
    assert read_at_age(time.clock_gettime(time.CLOCK_BOOTTIME) + 1) is None
    assert read_at_age(STALL_SECONDS) == HealthReport(is_leaving=True, is_stalled=True)
    file.keep(HealthReport(is_leaving=True))
    assert not file.read()[0].is_stalled


def test_a_report_follows_changes_on_a_full_file_system_and_is_back_at_once_when_removed(
    tmp_path, in_sandbox
):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4k", "tmpfs", tmp_path], check=True)
    try:
        file = ReportFile(tmp_path)
        for report in (
            HealthReport(),
            HealthReport(is_leaving=True),
            HealthReport(),
        ):  # the first takes all the room
            file.keep(report)
            assert file.read()[0] == report
        (tmp_path / HEALTH_FILE).unlink()
        file.keep(HealthReport())
        assert file.read()[0] == HealthReport()
    finally:
        subprocess.run(["umount", tmp_path], check=True)
