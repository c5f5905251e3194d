"""A load balancer's health checks, sent while something else happens."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException
from typing import NamedTuple

HEALTHZ_PORT = 10256
TIMEOUT = 60  # on a busy machine; a caller that has it to itself may also judge the times
_INTERVAL, _LONGEST_RUN = 0.1, 900


class HealthCheck(NamedTuple):
    """One HTTP health check, and the status that it expects."""

    address: str
    port: int
    path: str = "/healthz"
    status: int = 200

    def send(self, host):
        """Return the status, or the name of the error that came in its place."""
        try:
            with host.entered(), closing(HTTPConnection(self.address, self.port, TIMEOUT)) as connection:
                connection.request("GET", self.path)
                response = connection.getresponse()
                response.read()
                return response.status
        except (OSError, HTTPException) as error:
            return type(error).__name__


def probes_of(node, statuses):
    """The node's own two health checks, and one for each node port in `statuses`, in each family."""
    wanted = [(HEALTHZ_PORT, "/healthz", 200), (HEALTHZ_PORT, "/livez", 200)]
    wanted += [(port, "/", status) for port, status in statuses.items()]
    return [HealthCheck(address, *each) for address in node.addresses.values() for each in wanted]


def all_pass(host, probes):
    assert [probe.send(host) for probe in probes] == [probe.status for probe in probes]
    return True


@contextmanager
def health_checked(host, probes):
    """Sends each probe every 100 ms, and fails if one does. Yields how long each answer has taken."""
    done, began, failures, seconds = threading.Event(), time.monotonic(), [], []

    def keep_sending(probe):
        while (sent := time.monotonic()) < began + _LONGEST_RUN:
            is_last = done.is_set()
            if (answer := probe.send(host)) != probe.status:
                failures.append(f"at {sent - began:.2f} s, {probe}: {answer}")
            seconds.append(time.monotonic() - sent)
            if is_last:
                return
            done.wait(max(0, sent + _INTERVAL - time.monotonic()))

    with ThreadPoolExecutor(len(probes)) as pool:
        sending = pool.map(keep_sending, probes)
        try:
            yield seconds
        finally:
            done.set()
        list(sending)
    assert not failures, "\n".join([f"{len(failures)} of {len(seconds)} probes failed", *failures[:20]])


def get(host, address, port, path="/healthz"):
    with host.entered(), closing(HTTPConnection(address, port, timeout=10)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.headers, json.load(response)


def checked_service(world, *endpoints):
    service = world.service(*endpoints, externalTrafficPolicy="Local")
    world.finish_sync()
    return service, service.manifest["spec"]["healthCheckNodePort"]
