"""The lab's wiring: hosts on a switch, and a gateway with an "internet" behind it."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path

from control.lab import sandbox
from control.lab.host import Host, LabError, run

UPLINK = "eth0"
SECOND_UPLINK = "eth1"

_NODE_SUBNETS = {4: "192.168.77.0/24", 6: "fd00:77::/64"}
_FAR_SUBNETS = {4: "192.168.78.0/24", 6: "fd00:78::/64"}
_SIDE_SUBNETS = {4: "172.30.0.0/24", 6: "fd00:30::/64"}
_INTERNET = {4: "203.0.113.10", 6: "2001:db8::10"}


class Switch(Host):
    """A bridge in a namespace of its own, which carries one subnet per family."""

    def __init__(self, name: str, namespace: Path, subnets: Mapping[int, str], mtu: int) -> None:
        super().__init__(name, namespace)
        self._subnets = {family: ip_network(subnet) for family, subnet in subnets.items()}
        self._mtu = mtu
        self._plugged: list[tuple[Host, str]] = []
        self.set_sysctls({"ipv6/conf/default/disable_ipv6": "1"})
        with suppress(FileNotFoundError):  # these exist only while br_netfilter is loaded
            self.set_sysctls({f"bridge/bridge-nf-call-{table}tables": "0" for table in ("ip", "ip6", "arp")})
        self.ip(["link add bridge0 up type bridge mcast_snooping 0"])

    def plug(self, host: Host, suffix: int, link: str = UPLINK) -> dict[int, str]:
        """Give `host` a link, with addresses that read `suffix` at the end in both families."""
        self.ip(
            [
                f"link add name {host.name} mtu {self._mtu} type veth"
                f" peer name {link} mtu {self._mtu} netns {host.namespace}",
                f"link set dev {host.name} master bridge0 up",
            ]
        )
        host.set_sysctls({f"ipv6/conf/{link}/accept_dad": "0"})
        addresses, commands = {}, [f"link set {link} up"]
        for family, subnet in self._subnets.items():
            addresses[family] = str(subnet[int(str(suffix), 10 if family == 4 else 16)])
            commands.append(f"address add {addresses[family]}/{subnet.prefixlen} dev {link}")
        host.ip(commands)
        self._plugged.append((host, link))
        return addresses

    def set_mtu(self, mtu: int) -> None:
        """Set the MTU of every link that is plugged in, at both ends."""
        self._mtu = mtu
        for host, link in self._plugged:
            self.ip([f"link set dev {host.name} mtu {mtu}"])
            host.ip([f"link set dev {link} mtu {mtu}"])

    def drop_foreign_addresses(self, host: Host) -> None:
        """Let `host` send only from its own addresses, as a cloud's network does."""
        allowed = {4: ["0.0.0.0"], 6: ["::", "fe80::/10"]}
        rules = [
            f"ip{'6' * (family == 6)} saddr != {{ {', '.join([address, *allowed[family]])} }} drop"
            for family, address in host.addresses.items()
        ]
        hook = f'type filter hook ingress device "{host.name}" priority 0'
        chain = f"chain {host.name} {{ {'; '.join([hook, *rules])}; }}"
        self.run("nft", "-f", "-", stdin=f"table netdev cloud {{ {chain}; }}")


class Topology:
    """A switch and the host `outside`. All of it lives below `directory`, and ends with `close`."""

    def __init__(self, families: Sequence[int] = (4, 6), mtu: int = 1500) -> None:
        if not sandbox.is_inside():
            raise LabError("a lab runs only in a sandbox: start it through control.lab.sandbox.wrap")
        if not families or not set(families) <= {4, 6}:
            raise LabError(f"families must hold 4, 6 or both, not {families!r}")
        self.resources = ExitStack()
        self.directory = Path(tempfile.mkdtemp(prefix="lab-", dir="/run"))
        # A mount of its own, so that one unmount releases every namespace and pin below it.
        run("mount", "-t", "tmpfs", "-o", "mode=700", "lab", self.directory)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._families, self._mtu = families, mtu
            self.switch = self._add_switch("switch", _NODE_SUBNETS)
            self.internet = {family: _INTERNET[family] for family in families}
            self.outside = Host("outside", self.namespace_for("outside"))
            self.outside.addresses = self.switch.plug(self.outside, 1)
            self.outside.ip(f"address add {address} dev lo" for address in self.internet.values())
            on_failure.pop_all()

    def namespace_for(self, name: str) -> Path:
        return self.directory / "netns" / name

    def connect(self, host: Host, number: int, *, far: bool = False) -> dict[int, str]:
        """Put machine `number` on the switch, or on a `far` subnet. Returns its gateways, on `outside`."""
        switch, gateways = self._far_subnet if far else (self.switch, self.outside.addresses)
        host.set_sysctls({"ipv4/conf/all/rp_filter": "1", "ipv4/conf/default/rp_filter": "1"})
        host.addresses = switch.plug(host, int(f"1{number}"))
        host.ip(f"route add default via {gateway}" for gateway in gateways.values())
        return gateways

    def add_second_uplink(self, host: Host) -> tuple[dict[int, str], Host]:
        """Plug `host` into a second switch. Return its addresses there, and the only other host on it."""
        switch = self._add_switch(f"{host.name}-switch", _SIDE_SUBNETS)
        beside = Host(f"beside-{host.name}", self.namespace_for(f"beside-{host.name}"))
        beside.addresses = switch.plug(beside, 1)
        return switch.plug(host, 2, SECOND_UPLINK), beside

    @cached_property
    def _far_subnet(self) -> tuple[Switch, dict[int, str]]:
        switch = self._add_switch("far-switch", _FAR_SUBNETS)
        self.outside.set_sysctls({"ipv4/ip_forward": "1", "ipv6/conf/all/forwarding": "1"})
        return switch, switch.plug(self.outside, 1, SECOND_UPLINK)

    def _add_switch(self, name: str, subnets: Mapping[int, str]) -> Switch:
        ours = {family: subnets[family] for family in self._families}
        return Switch(name, self.namespace_for(name), ours, self._mtu)

    def close(self) -> None:
        self.resources.close()
        run("umount", "--lazy", self.directory)
        self.directory.rmdir()
