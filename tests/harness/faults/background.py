"""Threads whose errors fail the test."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def in_background(*loops):
    """Run each loop on a thread, and give it an event that tells it to return."""
    stopping = threading.Event()
    with ThreadPoolExecutor(len(loops)) as pool:
        running = [pool.submit(loop, stopping) for loop in loops]
        try:
            yield
        finally:
            stopping.set()
    for each in running:
        each.result()


def at_once(function, *arguments):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(function, *arguments))
