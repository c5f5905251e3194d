"""Plays the agent: keeps what a source delivers, and lets a test wait for it."""

import time
from contextlib import contextmanager

from control.model.objects import EndpointSlice, ObjectKey, Service


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


class Recorder:
    """Keeps every delivery of a source, and the objects that they add up to."""

    def __init__(self, source=None):
        self.source = source
        self.deliveries = []
        self.objects = {}
        self.when_complete = None

    def deliver(self, changes):
        merged = self.objects | dict(changes)
        self.deliveries.append(dict(changes))
        self.objects = {key: item for key, item in merged.items() if item is not None}

    def complete(self):
        assert self.when_complete is None
        self.when_complete = dict(self.objects)

    def service(self, name, namespace="default"):
        return self.objects.get(ObjectKey(Service, namespace, name))

    def port_of(self, name, namespace="default"):
        service = self.service(name, namespace)
        return service and service.spec.ports[0].port

    def slices_of(self, name):
        slices = (item for item in self.objects.values() if isinstance(item, EndpointSlice))
        return [item for item in slices if item.metadata.service == name]

    def problem(self, text):
        """Wait for a problem that holds `text`."""
        return eventually(lambda: [line for line in self.source.problems() if text in line])[0]

    def wait_until_healthy(self):
        eventually(lambda: not self.source.problems())


@contextmanager
def recording(source):
    recorder = Recorder(source)
    source.start(recorder.deliver, recorder.complete)
    try:
        yield recorder
    finally:
        source.stop()
