"""A node whose programs are loaded but not attached, and are run on made-up packets."""

import socket
import struct
from ipaddress import ip_network
from typing import NamedTuple

from scapy.layers.inet import IP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from dataplane.addresses import parse_address
from dataplane.ebpf import dump, flow_table, syscall
from dataplane.ebpf.sweep import sweep
from dataplane.limits import Limits
from dataplane.state import Endpoint, Frontend, FrontendKey, LocalNode, PeerPath, PodLink, Protocol, Uplink

UPLINK_MAC, ROUTER_MAC, PEER_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02", "02:00:00:00:00:03"
VERDICTS = {2**32 - 1: "pass", 2: "drop", 7: "redirect"}
XDP_VERDICTS = {1: "drop", 2: "pass", 3: "redirect"}


class Addresses(NamedTuple):
    """The addresses of the rig's node and of the hosts around it, in one family."""

    node: str
    router: str
    peer: str
    gateway: str
    pod: str
    neighbour: str
    remote: str
    service: str
    outsider: str
    subnet_length: int
    pod_cidr: str
    peer_cidr: str


LIMITS = Limits(flows=256, frontends=64, backends=1024)


ADDRESSES = {
    4: Addresses(
        *("192.168.77.11", "192.168.77.1", "192.168.77.12"),
        *("10.244.1.1", "10.244.1.2", "10.244.1.3", "10.244.2.2"),
        *("10.96.0.80", "203.0.113.10", 24, "10.244.1.0/24", "10.244.2.0/24"),
    ),
    6: Addresses(
        *("fd00:77::11", "fd00:77::1", "fd00:77::12"),
        *("fd00:1::1", "fd00:1::2", "fd00:1::3", "fd00:2::2"),
        *("fd00:96::80", "2001:db8::10", 64, "fd00:1::/64", "fd00:2::/64"),
    ),
}


class RunResult(NamedTuple):
    """What a program returned, and the frame as it left it."""

    verdict: str
    frame: bytes

    @property
    def packet(self):
        return Ether(self.frame).payload


def ip(source, destination, ttl=64, **fields):
    if ":" in source:
        return IPv6(src=source, dst=destination, hlim=ttl, **fields)
    return IP(src=source, dst=destination, ttl=ttl, **fields)


def wire(host):
    """Give `host` the links and routes that the programs ask the kernel about."""
    commands = [f"link add eth0 address {UPLINK_MAC} up type veth peer name wire", "link set wire up"]
    commands += [f"link add {name} type veth peer name {name}-end" for name in ("pod", "neighbour")]
    for a in ADDRESSES.values():
        commands += [
            f"address add {a.node}/{a.subnet_length} dev eth0 nodad",
            f"neighbour add {a.router} lladdr {ROUTER_MAC} dev eth0",
            f"neighbour add {a.peer} lladdr {PEER_MAC} dev eth0",
            f"route add default via {a.router}",
            f"route add {a.peer_cidr} via {a.peer}",
        ]
    host.ip(commands)
    host.set_sysctls({"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1"})


class Rig:
    """Runs the loaded programs on made-up packets, and reads their maps. Use it in the node's namespace."""

    def __init__(self, root, datapath, backend):
        self.root, self.datapath, self.backend = root, datapath, backend
        self.ifindex = {name: index for index, name in socket.if_nameindex()}
        self.ports = {
            name: PodLink(
                name, self.ifindex[name], f"02:00:00:00:0{n}:01", f"02:00:00:00:0{n}:02", _both(name)
            )
            for n, name in enumerate(("pod", "neighbour"), start=1)
        }
        uplink = Uplink("eth0", self.ifindex["eth0"], UPLINK_MAC, 1500, _both("node"))
        cidrs = tuple(ip_network(a.pod_cidr) for a in ADDRESSES.values())
        backend.set_node(LocalNode(cidrs, frozenset(uplink.sources), (uplink,), None, frozenset()))
        peer_cidrs = tuple(ip_network(a.peer_cidr) for a in ADDRESSES.values())
        backend.update_peers({"peer": PeerPath(peer_cidrs, _both("peer"), None)})
        for port in self.ports.values():
            backend.add_pod(port)
        backend.update_frontends(dict.fromkeys(backend.read_frontends()))
        for slot, _ in self.entries("flows"):
            self.age(slot, seconds=10**7)
        assert sweep(datapath) == 0
        self._drops_before = dict(self.entries("drops"))

    def serve(self, address, port, *backends, **fields):
        frontend = Frontend(frozenset(Endpoint(parse_address(a), p) for a, p in backends), **fields)
        keys = [FrontendKey(parse_address(address), port, protocol) for protocol in Protocol]
        self.backend.update_frontends(dict.fromkeys(keys, frontend))

    def run(self, program, packet, link=None, gso_size=0, flags=0):
        """Run a tc program on `packet`, which is an IP packet or the bytes of a whole frame."""
        link = link or ("pod" if program.endswith("_pod") else "eth0")
        context = struct.pack("40xI132xI12x", self.ifindex[link], gso_size)
        result = syscall.test_run(self._descriptor(program), _frame(packet), context=context, flags=flags)
        return RunResult(VERDICTS[result.verdict], result.packet)

    def run_xdp(self, packet):
        frame = _frame(packet)
        context = struct.pack("6I", 0, len(frame), 0, self.ifindex["eth0"], 0, 0)
        result = syscall.test_run(self._descriptor("dataplane_xdp"), frame, context=context)
        return RunResult(XDP_VERDICTS[result.verdict], result.packet)

    def entries(self, name):
        return list(dump.entries(self.root, name))

    def flow_keys(self):
        return [key for name in flow_table.INDEXES for key, _ in self.entries(name)]

    def drops(self):
        """The drops that have been counted since this rig was made."""
        counts = {reason: count - self._drops_before[reason] for reason, count in self.entries("drops")}
        return {reason: count for reason, count in counts.items() if count}

    def age(self, slot, seconds):
        """Make a flow look as if all of it had happened earlier."""
        flows = flow_table.holder_of(self.datapath.maps, slot)
        flow = flows.get(slot)
        for moment in ("started", "last_seen"):
            flow[moment] = (flow[moment] - int(seconds * 1e9)) % 2**64
        for side in flow["sides"]:
            side["valid_epoch"] = (side["valid_epoch"] - 1) % 2**32
        flows.put(slot, flow)

    def survives(self, seconds):
        """Whether the only flow is still there after that much silence."""
        ((slot, _),) = self.entries("flows")
        self.age(slot, seconds)
        return sweep(self.datapath) == 1

    def _descriptor(self, program):
        return self.datapath.programs[program].descriptor


def _both(name):
    return tuple(parse_address(getattr(a, name)) for a in ADDRESSES.values())


def _frame(packet):
    return packet if isinstance(packet, bytes) else bytes(Ether(src=ROUTER_MAC, dst=UPLINK_MAC) / packet)
