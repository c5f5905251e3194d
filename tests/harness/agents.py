"""Restarting agents, also under faults, and reading their status."""

import shlex
import shutil
import sys
import time
from contextlib import closing
from http.client import HTTPConnection
from signal import SIGTERM

from control.agent.reconciler import SETTLE_SECONDS
from control.lab.host import LabError, run
from control.lab.traffic import eventually
from dataplane.c_sources import SOURCE_FOLDER
from dataplane.errors import DataplaneError
from tests.harness.old_kernel import without_command
from tests.harness.world import query

PATIENCE = 120  # for what may include a compile on a busy machine
ON_AN_OLD_KERNEL = without_command("MAP_LOOKUP_BATCH")


def is_running(node):
    return node.agent is not None and node.agent.poll() is None


def restart(nodes, *args, signal=SIGTERM, wait=True, **options):
    for node in nodes:
        if is_running(node):
            node.stop_agent(signal)
        node.start_agent(*args, wait=False, **options)
    for node in nodes if wait else ():
        node.wait_until_ready()


def status(node):
    """Return the agent's status, waiting if it has only just been started."""

    def answer():
        if not is_running(node):
            raise LabError(f"the agent has exited:\n{node.agent_log()}")
        try:
            return query(node, "status")
        except DataplaneError as error:
            raise AssertionError(str(error)) from None

    return eventually(answer, PATIENCE)


def problem(node, words):
    """Waits for the problem that holds `words`, and returns it."""

    def find():
        lines = status(node)["problems"]
        assert any(words in line for line in lines), lines
        return next(line for line in lines if words in line)

    return eventually(find, PATIENCE)


def wait_until_healthy(node):
    def check():
        found = status(node)
        assert (found["ready"], found["problems"]) == (True, []), found["problems"]
        return True

    eventually(check, PATIENCE)


def paths(node):
    """How each other node's pod CIDRs are reached."""
    return {
        peer["name"]: {route["path"] for route in peer["routes"]}
        for peer in query(node, "nodes")
        if peer["name"] != node.name
    }


def wait_for_paths(node, expected):
    def check():
        assert paths(node) == expected
        return True

    eventually(check)


def http_get(node, path, port=19249):
    with node.entered(), closing(HTTPConnection("127.0.0.1", port, timeout=10)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read().decode()


def with_mounts(node, *mounts):
    """A wrapper under which only the agent sees these mounts, and still sees new pods' namespaces."""
    run("mount", "--make-shared", node.directory.parent)
    script = " && ".join([*(shlex.join(["mount", *map(str, mount)]) for mount in mounts), 'exec "$@"'])
    return ["unshare", "--mount", "--propagation=slave", "sh", "-c", script, "sh"]


def patched_by(code):
    """A wrapper that runs Python code in the agent's process before the agent starts."""
    # The usual command follows as arguments: the interpreter, -m, the module, and then its flags.
    start = "import sys; from control.agent import main; sys.argv[1:] = sys.argv[4:]; main.main()"
    return [sys.executable, "-c", f"{code}\n{start}"]


class OtherRelease:
    """A copy of the C sources to edit, which an agent under `wrapper` sees in place of its own."""

    def __init__(self, node, folder):
        self._file = shutil.copytree(SOURCE_FOLDER, folder / "bpf") / "pod.c"
        self._original = self._file.read_text()
        self.wrapper = with_mounts(node, ("--bind", self._file.parent, SOURCE_FOLDER))

    def replace(self, name, old, new):
        file = self._file.parent / name
        text = file.read_text()
        assert old in text
        file.write_text(text.replace(old, new, 1))

    def append(self, code):
        self._file.write_text(f"{self._original}{code}\n")


def uninstall(node, *flags):
    return node.dpctl(
        "uninstall", f"--cni-conf-dir={node.cni_conf_dir}", f"--cni-bin-dir={node.cni_bin_dir}", *flags
    )


def passes(node):
    query(node, "nodes")  # answered only between passes
    return node.agent_log().count("looked the node over")


def passes_once_quiet(node):
    """Wait until the agent makes no more repair passes, and return how many it has made."""

    def count_unless_it_grows():
        before = passes(node)
        time.sleep(2 * SETTLE_SECONDS)
        return passes(node) == before and before

    return eventually(count_unless_it_grows)
