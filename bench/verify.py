"""Proof, before any timing, that a contender's traffic takes the path that it is credited with."""

import json
from pathlib import Path

from bench.contenders import Contender
from bench.paths import Endpoints, TrafficPath
from control.lab.cluster import Lab
from control.lab.host import Host, LabError
from control.lab.traffic import Connection, EchoServer, Transport, ask, eventually
from tests.harness.lab.crowd import PORT

_EXCHANGES = 50
_PROGRAMMING_TIMEOUT = 60
_COUNTERS = Path("/proc/thread-self/net")


def verify(path: TrafficPath, contender: Contender, lab: Lab, route: Endpoints) -> None:
    with EchoServer(route.server, PORT):
        try:
            # An early SYN would leave conntrack an untranslated entry, on which a later connection hangs.
            eventually(
                lambda: ask(route.client, route.address, PORT, "udp", timeout=0.5), _PROGRAMMING_TIMEOUT
            )
            faults = [
                *_faults(path, contender, lab, route, "tcp"),
                *_faults(path, contender, lab, route, "udp"),
            ]
        except OSError as error:
            faults = [str(error)]
    if faults:
        raise LabError(f"{contender.name}: traffic to {route.address} is not as claimed: {'; '.join(faults)}")


def _faults(
    path: TrafficPath, contender: Contender, lab: Lab, route: Endpoints, transport: Transport
) -> list[str]:
    switched = _bridged_packets(lab.topology.switch)
    forwarded = _forwarded_packets(lab, route.family)
    unwrapped = _tunnelled_packets(lab)
    with Connection(route.client, route.address, PORT, transport) as connection:
        sources = {connection.ask().source for _ in range(_EXCHANGES)}
    switched = _bridged_packets(lab.topology.switch) - switched
    forwarded = _forwarded_packets(lab, route.family) - forwarded
    unwrapped = _tunnelled_packets(lab) - unwrapped

    packets = 2 * _EXCHANGES
    claims = {
        f"the server saw {', '.join(sources)}": sources == {route.seen_as.address(route.family)},
        f"{switched} packets crossed the switch": (switched >= packets) == path.leaves_node,
        f"{unwrapped} packets came out of a tunnel": (unwrapped >= packets) == contender.tunnels,
        f"the nodes' stacks forwarded {forwarded} packets": (
            forwarded >= packets if contender.stack_forwards or path.leaves_cluster else forwarded == 0
        ),
    }
    return [f"over {transport.upper()}, {observed}" for observed, holds in claims.items() if not holds]


def _bridged_packets(switch: Host) -> int:
    """What the switch's ports have received."""
    with switch.entered():
        links = [line.replace(":", " ").split() for line in (_COUNTERS / "dev").read_text().splitlines()[2:]]
    return sum(int(packets) for _name, _bytes, packets, *_ in links)


def _tunnelled_packets(lab: Lab) -> int:
    """What the nodes' VXLAN links have received."""
    listings = (node.run("ip", "-json", "-stats", "link", "show", "type", "vxlan") for node in lab.nodes)
    return sum(link["stats64"]["rx"]["packets"] for text in listings for link in json.loads(text) if link)


def _forwarded_packets(lab: Lab, family: int) -> int:
    return sum(_forwarded_by(node, family) for node in lab.nodes)


def _forwarded_by(node: Host, family: int) -> int:
    with node.entered():
        if family == 4:
            names, values = (line.split() for line in (_COUNTERS / "snmp").read_text().splitlines()[:2])
            return int(values[names.index("ForwDatagrams")])
        words = (_COUNTERS / "snmp6").read_text().split()
        return int(words[words.index("Ip6OutForwDatagrams") + 1])
