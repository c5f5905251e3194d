import os
import subprocess
from contextlib import contextmanager

import click
import pytest

from control.lab.traffic import eventually
from tests.harness.flow_records import FlowPipeline, numbered, read_lines


@pytest.fixture
def path(tmp_path):
    return tmp_path / "flows.log"


@contextmanager
def logging_to(path, *flags, **lost):
    rig = FlowPipeline(path.parent, f"--flow-log={path}", *flags, **lost)
    try:
        yield rig
    finally:
        rig.flows.stop()


@pytest.mark.parametrize("files", [1, 3])
def test_rotation_keeps_the_newest_within_its_bounds(path, files):
    with logging_to(path, "--flow-log-max-size=8Ki", f"--flow-log-max-files={files}") as rig:
        rig.deliver(numbered(range(1000)))
    kept = sorted(path.parent.glob("flows.log*"), reverse=True)
    assert len(kept) == files
    assert all(file.stat().st_size <= 8192 for file in kept)
    assert all(file.stat().st_size > 7500 for file in kept[:-1])
    numbers = [number for file in kept for number in read_lines(file.read_text())[0]]
    assert numbers == list(range(numbers[0], 1000))


def test_a_log_that_was_moved_away_is_begun_anew(path):
    with logging_to(path) as rig:
        path.rename(path.with_name("moved"))
        rig.deliver(numbered([1]))
    assert read_lines(path.read_text()) == ([1], {})


def test_half_a_line_of_a_killed_agent_is_removed(path):
    with logging_to(path) as rig:
        rig.deliver(numbered([1, 2]))
    os.truncate(path, path.stat().st_size - 30)
    with logging_to(path) as rig:
        rig.deliver(numbered([3]))
    assert read_lines(path.read_text()) == ([1, 3], {})


def test_a_full_disk_loses_only_records_and_the_log_tells_how_many(in_sandbox, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", tmp_path], check=True)
    try:
        path, ballast = tmp_path / "flows.log", tmp_path / "ballast"
        ballast.write_bytes(bytes(32_000))
        with logging_to(path) as rig:
            rig.deliver(numbered(range(500)))
            eventually(lambda: rig.flows.lost()["log_unwritable"])
            assert "No space left" in rig.problems.lines()[0]
            assert path.read_text().endswith("\n")
            ballast.unlink()
            rig.deliver(numbered([500]))
        numbers, lost = read_lines(path.read_text())
        assert numbers == [*range(len(numbers) - 1), 500]
        assert lost == {"log_unwritable": 501 - len(numbers)}
        assert rig.problems.lines() == []
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_a_stalled_reader_holds_nothing_up_and_is_told_what_it_missed(path):
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    text = ""

    def has_read_all():
        nonlocal text
        text += os.read(reader, 1 << 20).decode()
        numbers, lost = read_lines(text)
        return len(numbers) + sum(lost.values()) == 5000

    with logging_to(path, "--limit=waiting_records=1000") as rig:
        for start in range(0, 5000, 100):
            rig.deliver(numbered(range(start, start + 100)))
        assert rig.flows.lost()["log_behind"] >= 3000
        eventually(has_read_all, 60)
    os.close(reader)
    numbers, lost = read_lines(text)
    assert numbers[-1000:] == list(range(4000, 5000))
    assert lost == {"log_behind": rig.flows.lost()["log_behind"]}


def test_standard_output(tmp_path, capfd):
    rig = FlowPipeline(tmp_path, "--flow-log=-")
    rig.deliver(numbered(range(100)))
    rig.flows.stop()
    assert read_lines(capfd.readouterr().out) == (list(range(100)), {})


def test_the_kernel_s_losses_are_told_once_also_those_between_two_agents(path):
    with logging_to(path, buffer_full=100) as rig:
        rig.observer.lost["buffer_full"] += 5
    assert read_lines(path.read_text()) == ([], {"buffer_full": 5})
    with logging_to(path, buffer_full=125):
        pass
    assert read_lines(path.read_text()) == ([], {"buffer_full": 25})
    with logging_to(path, buffer_full=2):  # the maps are new
        pass
    assert read_lines(path.read_text()) == ([], {"buffer_full": 27})


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--flow-log", "{}/missing/flows.log", "No such file"),
        ("--flow-log", "{}", "Is a directory"),
        ("--flow-log-max-size", "lots", "not a size"),
        ("--flow-log-max-size", "100", "less than 4Ki"),
        ("--flow-log-max-files", "0", "range"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flag, value, cause):
    with pytest.raises(click.UsageError) as raised:
        FlowPipeline(tmp_path, flag, value.format(tmp_path))
    assert flag in raised.value.format_message()
    assert cause in raised.value.format_message()
