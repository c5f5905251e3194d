"""Asking a node's health check ports, as a load balancer does."""

import json
from contextlib import closing
from http.client import HTTPConnection

HEALTHZ_PORT = 10256


def get(host, address, port, path="/healthz"):
    with host.entered(), closing(HTTPConnection(address, port, timeout=10)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.headers, json.load(response)


def checked_service(world, *endpoints):
    service = world.service(*endpoints, externalTrafficPolicy="Local")
    world.finish_sync()
    return service, service.manifest["spec"]["healthCheckNodePort"]
