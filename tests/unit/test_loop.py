import threading

from control.agent.loop import Loop
from control.lab.traffic import eventually


def test_a_slow_task_is_logged_once_with_the_place_where_it_waits(caplog):
    loop, release = Loop(slow_seconds=0.02), threading.Event()

    def wait_for_release():
        release.wait()

    loop.post(wait_for_release)
    thread = threading.Thread(target=loop.run)
    thread.start()
    try:
        eventually(lambda: "in wait_for_release" in caplog.text)
    finally:
        release.set()
        loop.stop()
        thread.join()
    assert caplog.text.count("in wait_for_release") == 1
