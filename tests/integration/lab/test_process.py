import os
import signal
import subprocess

import pytest

from control.lab.process import ProcessIdentity

pytestmark = pytest.mark.long


@pytest.fixture
def child():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        yield child


def test_kill_ends_the_process_and_may_be_repeated(child):
    identity = ProcessIdentity.of(child.pid)
    assert identity.is_running()
    identity.kill()
    assert not identity.is_running()  # though nobody has reaped it yet
    assert child.wait() == -signal.SIGKILL
    identity.kill()


@pytest.mark.parametrize("difference", [{"start_time": 1}, {"boot_id": "an earlier boot"}])
def test_a_later_owner_of_the_id_is_left_alone(child, difference):
    earlier_owner = ProcessIdentity.of(child.pid)._replace(**difference)
    assert not earlier_owner.is_running()
    earlier_owner.kill()
    assert os.waitpid(child.pid, os.WNOHANG) == (0, 0)
