"""What dpctl says when something is missing. Its view of a cluster is tested with the traffic."""

import os
import socket
import sys

import pytest

from control.agent.api.server import QueryServer
from control.defaults import QUERY_SOCKET
from control.dpctl.main import dpctl, main
from dataplane.limits import Limits


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["dpctl", f"--state-dir={tmp_path}", *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        said = capsys.readouterr()
        code = ended.value.code
        return (1, code) if isinstance(code, str) else (code, said.out + said.err)

    return run


@pytest.mark.parametrize("command", ["status", "services", "pods", "nodes"])
def test_without_an_agent(run, command):
    code, said = run(command)
    assert code == 1
    assert "no agent answers" in said and "Start dataplane-agent" in said


def test_maps_without_root(run, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert run("map", "list") == (1, "dpctl: only root may read BPF maps: use sudo")


def test_maps_without_pins(run, tmp_path, in_sandbox):
    code, said = run("map", f"--bpffs-dir={tmp_path}/none", "list")
    assert code == 1
    assert f"no maps are pinned in {tmp_path}/none" in said


@pytest.mark.parametrize("arguments", [["map", "dump", "nonsense"], ["status", "-o", "yaml"], ["nonsense"]])
def test_wrong_usage(run, arguments):
    assert run(*arguments)[0] == 2


def test_names_from_the_cluster_stay_text(run, tmp_path):
    pod = {"namespace": "a", "name": "x\x1b[2J\n", "addresses": [], "link": "l", "programmed": True}
    with QueryServer(tmp_path / QUERY_SOCKET, {"pods": lambda: [pod]}, Limits()):
        with socket.socket(socket.AF_UNIX) as rude:
            rude.connect(str(tmp_path / QUERY_SOCKET))
            rude.sendall(b"\xff" * 100 + b"\n")
            assert b"knows no query" in rude.recv(10_000)
        code, said = run("pods")
    assert code == 0
    assert said.splitlines()[1].split() == ["a", r"x\x1b[2J\n", "-", "l", "yes"]


def test_a_pod_of_another_node_is_not_taken_for_one_without_policies(run, tmp_path):
    with QueryServer(tmp_path / QUERY_SOCKET, {"policies": list}, Limits()):
        assert "no such pod runs on this node" in run("policies", "--pod", "shop/web-1")[1]
        assert "no such pod" not in run("policies")[1]


def test_the_list_of_commands_cuts_no_summary_short(run):
    assert [line for line in run("--help")[1].splitlines() if line.endswith("...")][1:] == []  # after Usage


def test_every_command_shows_an_example():
    def commands(group):
        for command in group.commands.values():
            yield command
            if hasattr(command, "commands"):
                yield from commands(command)

    assert [command.name for command in commands(dpctl) if "Example" not in command.help] == []
