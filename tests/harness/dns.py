"""A cluster's DNS for tests: the zone that CoreDNS serves, and ways to query it and the cache."""

import dns.edns
import dns.flags
import dns.message
import dns.query
import dns.rcode
import dns.rrset

from control.lab.traffic import eventually
from tests.harness.freezing import paused
from tests.harness.lab.coredns import CLUSTER_DNS, exchange
from tests.harness.world import query

COREFILE = """. {
    acl secret.example.test {
        block net BLOCKED
    }
    template ANY ANY broken.test {
        rcode SERVFAIL
    }
    file zone cluster.local
    file zone example.test
}"""
ZONE = "\n".join(
    [
        "$TTL 30",
        "@ SOA ns admin 1 7200 1800 86400 20",
        "@ NS ns",
        "ns A 10.96.0.10",
        *("web.default.svc A 10.96.0.80", "web.default.svc AAAA fd00:10:96::80", "only4 A 10.1.1.1"),
        *(
            "secret A 10.1.1.4",
            "internet A 203.0.113.10",
            "internet AAAA 2001:db8::10",
            "www CNAME edge",
            "edge CNAME internet",
        ),
        *("twin A 203.0.113.10", "twin AAAA 2001:db8::10"),
        *("brief 1 A 10.1.1.2", "never 0 A 10.1.1.3", 'note TXT "Some Text"', "_http._tcp SRV 0 0 80 only4"),
        *(f"many A 10.2.0.{number}" for number in range(1, 6)),
        *(f"many AAAA fd00:2::{number}" for number in range(1, 6)),
        *(f"huge A 10.3.0.{number}" for number in range(1, 200)),
        "",
    ]
)


SECRET = "secret.example.test"


WEB = "web.default.svc.cluster.local"


def corefile_blocking(pod):
    """A Corefile that refuses `pod` the name `secret`, and nothing else."""
    return COREFILE.replace("BLOCKED", " ".join(pod.addresses.values()))


def resolve(client, server, name, kind="A", timeout=2.0, **options):
    asked = dns.message.make_query(name, kind, **options)
    return dns.message.from_wire(exchange(client, server, asked.to_wire(), timeout))


def cached(world, client=None):
    """The names and types in n1's cache: all, or those that are served to the address `client`."""
    entries = query(world.n1, "dns-list")
    return {(e["name"], e["type"]) for e in entries if client is None or e["client"] in (client, None)}


def learn(world, family, name, kind="A", pod=None):
    """Resolve a name until it is cached. Replies are learned in order, so earlier ones have been seen too."""
    pod = pod or world.client
    eventually(
        lambda: (
            resolve(pod, CLUSTER_DNS[family], name, kind)
            and (name, kind) in cached(world, pod.address(family))
        )
    )


def server_stopped(world):
    """Freeze CoreDNS, so that whatever is answered meanwhile came from the cache."""
    return paused(world.coredns)
