"""The journals, and when an agent gets what they hold."""

import logging
import shutil
from contextlib import closing

import pytest

from control.agent.lifecycle import Freshness
from control.agent.outage import last_known
from control.agent.outage.journal import Journal, apply_to
from control.agent.outage.last_known import LastKnown
from control.agent.startup.options import parse_options
from control.defaults import BPFFS_LINK
from control.lab import objects
from control.lab.traffic import eventually
from control.state_dir import point_to_pins
from tests.harness.model.builders import drop, endpoint, endpoint_slice, own_node, put, service

DATED = service("dated")
DATED["metadata"]["creationTimestamp"] = "2026-01-01T00:00:00Z"
NETWORK = put(own_node(), DATED, endpoint_slice(endpoint(1, "n1", ["a"], ready=True)))
POD = objects.pod("web", "n1", ["10.244.1.2"], labels={"a": "b"}, ports=[{"name": "x", "containerPort": 1}])
POLICY = put(POD, objects.namespace("default"), objects.network_policy("web", ingress=[{"ports": None}]))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal"


@pytest.fixture
def journal(path, problems):
    with closing(Journal(path, "stamp", problems)) as opened:
        opened.begin(NETWORK | POLICY)
        yield opened


def test_a_journal_follows_each_change_and_stays_small(journal, path):
    wanted = NETWORK | POLICY
    for number in range(4000):
        changes = put(service(f"s{number}")) | drop(service(f"s{number - 3}"))
        journal.append(changes)
        apply_to(wanted, changes)
    before = path.stat().st_size
    assert journal.read() == wanted
    journal.maintain()
    assert journal.read() == wanted and path.stat().st_size < before / 100


def test_a_change_that_comes_while_the_file_is_written_anew_is_kept(journal, path, monkeypatch):
    changes, usage = [drop(POD)], shutil.disk_usage(path.parent)

    def interrupt(folder):
        if changes:
            journal.append(changes.pop())
        return usage

    path.unlink()
    monkeypatch.setattr(shutil, "disk_usage", interrupt)
    journal.maintain()
    assert journal.read().keys() == (NETWORK | POLICY).keys() - drop(POD).keys()


def test_a_damaged_journal_never_gives_an_older_state(journal, path):
    before = path.read_bytes()
    journal.append(drop(POD))
    whole, latest = path.read_bytes(), journal.read()
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        assert journal.read() is None
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x10]) + whole[place + 1 :])
        assert journal.read() in (None, latest)
    path.write_bytes(before + whole[len(before) : -5])  # killed while writing what the kernel never got
    assert journal.read() == NETWORK | POLICY


def test_without_room_the_file_goes_until_there_is_some(journal, path, problems, monkeypatch):
    monkeypatch.setattr("control.agent.outage.journal._RETRY_SECONDS", 0)
    usage = shutil.disk_usage(path.parent)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda folder: usage._replace(free=4096))
        journal.append(drop(POD))
        journal.maintain()
        assert not path.exists() and "nearly full" in problems.lines()[0]
    journal.maintain()
    assert journal.read().keys() == (NETWORK | POLICY).keys() - drop(POD).keys() and problems.lines() == []


class Run:
    """One agent's life. It is both the source and the consumer."""

    def __init__(self, folder, problems, *flags):
        options = parse_options([f"--manifests={folder}", f"--state-dir={folder}", *flags])
        point_to_pins(folder, options.bpffs_dir)
        self.objects, self.completions, self.is_current, self.is_stalled = {}, [], False, False
        self.last_known = LastKnown(options, self, lambda: self.is_stalled, problems)
        self.last_known.start(self)

    def start(self, deliver, on_complete):
        self.give, self.complete = deliver, on_complete

    def stop(self):
        pass

    def close(self):
        self.last_known.stop()

    def deliver(self, changes, freshness):
        apply_to(self.objects, changes)
        self.is_current |= freshness is Freshness.CURRENT

    def note_complete(self, freshness):
        self.completions.append(freshness is Freshness.CURRENT)

    def stall(self):
        self.is_stalled = True
        eventually(lambda: self.completions == [False])


@pytest.fixture
def later_run(tmp_path, problems, monkeypatch):
    monkeypatch.setattr(last_known, "_WAITING_SECONDS", 0.005)
    with closing(Run(tmp_path, problems)) as first:
        first.give(NETWORK)
        first.give(POLICY)
        first.complete()
    return lambda *flags: closing(Run(tmp_path, problems, *flags))


def test_the_last_known_objects_give_way_to_whole_lists_only(later_run, problems):
    network, policy = put(own_node(), service()), put(objects.network_policy("other"))
    with later_run() as run:
        run.stall()
        assert (run.objects, run.is_current) == (NETWORK | POLICY, False) and problems.lines()
        run.give(network)
        run.give(policy)
        assert (run.objects, run.is_current) == (network | POLICY, True)
        run.complete()
        assert (run.objects, run.completions, problems.lines()) == (network | policy, [False, True], [])


def test_an_agent_that_dies_between_the_lists_leaves_the_last_whole_policy(later_run):
    network = put(own_node())
    with later_run() as run:
        run.give(network)
        run.give(put(objects.namespace("alone")))
        run.stall()
        assert run.objects == network | POLICY
    with later_run() as run:
        run.stall()
        assert run.objects == network | POLICY


@pytest.mark.parametrize("flags", [(), ("--no-services",), ("--node-name=another",)])
def test_nothing_is_recalled_after_the_last_release_or_under_other_flags(later_run, tmp_path, caplog, flags):
    caplog.set_level(logging.INFO)
    if not flags:  # as that release starts
        (tmp_path / BPFFS_LINK).rename(tmp_path / "former")
    with later_run(*flags) as run:
        run.is_stalled = True
        eventually(lambda: "is not used" in caplog.text)
        assert (run.objects, run.completions) == ({}, [])
