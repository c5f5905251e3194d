"""The command as an operator meets it."""

import json
import subprocess
import sys

import pytest

from control.dpctl.doctor.findings import shell
from control.dpctl.doctor.run import CHECKS
from control.lab import objects
from tests.harness.doctor import problems, report


def test_a_healthy_node_with_direct_and_tunnelled_peers_has_no_fault(node):
    done = node.dpctl("doctor", "-o", "json")
    expected = {"node": node.name, "findings": [], "passed": list(CHECKS), "skipped": [], "notes": []}
    assert (json.loads(done.stdout), done.returncode) == (expected, 0)


def test_a_healthy_node_whose_peers_are_all_tunnelled_has_no_fault(world):
    assert report(world.nodes[2])["passed"] == list(CHECKS)


def test_a_fault_is_printed_with_its_remedy_and_without_control_characters(world):
    rival = world.n2.cni_conf_dir / "05-\x1b[2J\n.conf"
    rival.write_text("{}")
    done = world.n2.dpctl("doctor", "--check=cni-config")
    problem, remedy, command, _, summary = done.stdout.splitlines()
    world.n2.run("bash", "-c", command.removeprefix("  Run:  "))
    assert not rival.exists()
    assert done.returncode == 1
    assert problem.startswith("[cni-config] ") and remedy.startswith("  Mend: ")
    assert summary.startswith("1 fault found")
    assert "\x1b" not in done.stdout


@pytest.mark.parametrize("word", ["a b", "$(id)", "it's", "x;y", "\n\x1b", "é\udcff"])
def test_a_name_stays_one_word_of_a_command(word):
    command = shell("printf", "%s", word)
    printed = subprocess.run(["bash", "-c", command], capture_output=True, check=True).stdout
    assert command.isprintable()
    assert printed.decode(errors="surrogateescape") == word


@pytest.mark.parametrize(
    ("flag", "words"), [("--check=x", "is none of agent"), ("--peer=x", "no other node")]
)
def test_an_unknown_name_is_wrong_usage(world, flag, words):
    done = world.n2.dpctl("doctor", flag)
    assert done.returncode == 2
    assert words in done.stderr


def test_the_agent_of_another_namespace_is_refused(world):
    command = [sys.executable, "-m", "control.dpctl.main", f"--state-dir={world.n1.state_dir}", "doctor"]
    with world.n2.entered():
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "another network namespace" in done.stderr


def test_the_agents_own_problems_are_findings(world, publish):
    publish(objects.node("odd", ["not-an-address"], ["10.244.9.0/24"]))
    (problem,) = problems(world.n2, "agent")
    assert "odd" in problem and "not-an-address" in problem


def test_without_an_agent_the_checks_that_need_none_still_run(world):
    node, pod = world.n2, world.remote
    node.stop_agent()
    node.ip([f"route del {pod.address(4)}"])
    found = report(node)
    assert [finding["check"] for finding in found["findings"]] == ["agent", "pods"]
    assert f"the route to {pod.address(4)} is missing" in found["findings"][1]["problem"]
    assert {each["check"] for each in found["skipped"]} == {
        "state",
        "addresses",
        "overlaps",
        "kube-proxy",
        "foreign-policies",
        "peers",
        "encryption",
    }


def test_a_check_that_breaks_off_is_a_finding(world, tmp_path):
    (tmp_path / "ipam.json").write_text('{"version": 2}')
    done = world.n2.dpctl(f"--state-dir={tmp_path}", "doctor", "--check=pods")
    assert done.returncode == 1
    assert "[pods] the check could not finish: cannot use the address assignments" in done.stdout
