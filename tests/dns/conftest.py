import pytest

from control.lab import binaries
from control.lab.coredns import coredns, publish_as_cluster_dns
from tests.prerequisites import require
from tests.traffic.world import World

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


def corefile_blocking(pod):
    """Only from the name `secret`."""
    return COREFILE.replace("BLOCKED", " ".join(pod.addresses.values()))


@pytest.fixture(scope="session")
def world(in_sandbox):
    """CoreDNS runs in `third`. n1 and n3 have the cache, and n2 runs the fallback."""
    require(binaries.find("coredns"), "CoreDNS")
    with World(["ebpf", "netlink", "ebpf"], "--dns-max-ttl=25s") as world:
        publish_as_cluster_dns(world.lab, world.third)
        world.settle()
        corefile = corefile_blocking(world.neighbour)
        with coredns(world.lab, world.third, corefile, {"zone": ZONE}) as world.coredns:
            yield world
