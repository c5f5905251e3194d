"""The work that is due every two seconds."""

from dataclasses import fields
from operator import attrgetter
from unittest.mock import Mock

import pytest

from control.agent import maintenance
from control.agent.lifecycle import Attempts
from dataplane.errors import DataplaneError
from dataplane.problems import Problems

JOBS = (
    *("pods.maintain", "recovery.maintain", "choice.require_backend.return_value.maintain"),
    *("policy.maintain", "dns.maintain", "cni.restore_files"),
)


@pytest.mark.parametrize("failing", JOBS)
def test_a_job_that_fails_is_reported_and_holds_up_no_other(failing, tmp_path, monkeypatch):
    monkeypatch.setattr(maintenance, "sysctl", Mock())
    problems = Problems(Mock())
    parts = {field.name: Mock() for field in fields(maintenance.Maintenance) if field.init}
    parts |= {"options": Mock(state_dir=tmp_path), "attempts": Attempts(problems, Mock())}
    work = maintenance.Maintenance(**parts)
    attrgetter(failing)(work).side_effect = DataplaneError("no room")
    work.run()
    assert [job for job in JOBS if not attrgetter(job)(work).called] == []
    assert [line.rpartition(": ")[2] for line in problems.lines()] == ["no room"]
