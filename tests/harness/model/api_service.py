"""The API server's own Service, and another Service that may claim its addresses."""

from dataplane.addresses import with_port
from tests.harness.model.builders import endpoint_slice, service

PORT = {"name": "https", "port": 6443}
CLUSTER_IPS = {4: "10.96.0.1", 6: "fd00:10:96::1"}
OTHER_IPS = {4: "10.96.0.2", 6: "fd00:10:96::2"}
SERVERS = {4: "192.168.77.1", 6: "fd00:77::1"}
BALANCERS = {4: "192.0.2.1", 6: "2001:db8::1"}


def key(address):
    return f"{with_port(address, 6443)}/TCP"


def endpoints(of, family, *addresses):
    return endpoint_slice(*addresses, of=of, ports=[PORT], family=family)


def api(family):
    return service("kubernetes", [CLUSTER_IPS[family]], [PORT]), endpoints(
        "kubernetes", family, SERVERS[family]
    )


def other(family, port=PORT, **spec):
    return service("a", [OTHER_IPS[family]], [port], **spec)
