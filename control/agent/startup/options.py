"""The agent's flags."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import click

from control.agent.startup.flag_types import (
    ADDRESSES,
    BIND_ADDRESS,
    CIDRS,
    DURATION,
    FAMILIES,
    ICMP_TYPES,
    LIMITS,
    LINK_NAME,
    NODE_PORT_RANGES,
    SIZE,
    FlagError,
)
from control.defaults import BPFFS_DIR, CNI_BIN_DIR, CNI_CONF_DIR, STATE_DIR
from dataplane.addresses import LARGEST_MTU, SMALLEST_IPV6_MTU, Address, Network, host_network
from dataplane.ebpf.map_sizes import default_flows
from dataplane.limits import Limits
from dataplane.state import Peer


@dataclass(frozen=True)
class Options:
    """The values of the flags, each under its flag's name."""

    node_name: str
    kubeconfig: Path | None
    api_server: str | None
    manifests: Path | None
    backend: str
    routing: str
    vxlan_port: int
    vxlan_id: int
    encryption: str
    wireguard_port: int
    cluster_cidr: tuple[list[Network], ...]
    uplink: tuple[str, ...]
    mtu: int | None
    pod_link: str
    services: bool
    nodeport_addresses: tuple[list[Network] | Literal["primary"], ...]
    xdp: str
    host_rules: str
    masquerade: frozenset[int]
    non_masquerade_cidr: tuple[list[Network], ...]
    masquerade_config: Path | None
    network_policy: str
    secondary_icmp_types: frozenset[int]
    secondary_icmpv6_types: frozenset[int]
    dns_cache: bool
    dns_cache_scope: str
    dns_max_ttl: float
    domain_names_min_ttl: float
    dns_server: tuple[list[Address], ...]
    max_flows: int
    max_frontends: int
    max_backends: int
    limit: tuple[dict[str, int], ...]
    tcp_idle_timeout: float
    flow_log: str | None
    flow_log_max_size: int
    flow_log_max_files: int
    log_level: str
    log_format: str
    metrics_bind_address: tuple[str, int]
    metrics_on_node_address: bool
    max_service_series: int
    healthz_bind_address: tuple[str, int]
    cni_conf_dir: Path
    cni_bin_dir: Path
    state_dir: Path
    bpffs_dir: Path
    pod_dir: Path | None

    @property
    def demand_for_ebpf(self) -> str | None:
        """The flag that rules a fallback out, if any."""
        return "--backend ebpf" if self.backend == "ebpf" else "--xdp on" if self.xdp == "on" else None

    @cached_property
    def limits(self) -> Limits:
        """The limits as the flags set them. Of two values for one limit, the last counts."""
        given = {name: value for each in self.limit for name, value in each.items()}
        return Limits(self.max_flows, self.max_frontends, self.max_backends, **given)

    @property
    def rules_out_ipv6(self) -> bool:
        """Whether --mtu is too small for IPv6."""
        return self.mtu is not None and self.mtu < SMALLEST_IPV6_MTU

    @property
    def cluster_cidrs(self) -> tuple[Network, ...]:
        return tuple(cidr for given in self.cluster_cidr for cidr in given)

    def require_fit(self, own: Peer) -> None:
        """Raise FlagError if the flags do not fit the own Node."""
        for cidr in own.pod_cidrs:
            if cidr.version == 6 and self.rules_out_ipv6:
                raise FlagError(f"--mtu {self.mtu}: the pod CIDR {cidr} needs at least {SMALLEST_IPV6_MTU}")

    def node_port_ranges(self, own: Peer) -> list[Network] | None:
        """The ranges in which node ports open, or None for all of the node's addresses."""
        primary = [host_network(address) for address in own.addresses]
        ranges = [
            network
            for given in self.nodeport_addresses
            for network in (primary if given == "primary" else given)
        ]
        return ranges if any(self.nodeport_addresses) else None


def _flag(name: str, kind: Any, default: Any, help_text: str, **more: Any) -> click.Option:
    variable = "DATAPLANE_" + name.split("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.Option([name], type=kind, default=default, help=help_text, envvar=variable, **more)


def _default_node_name() -> str:
    return os.environ.get("NODE_NAME") or socket.gethostname().lower()  # as the kubelet names its Node


_FOLDER = click.Path(file_okay=False, resolve_path=True, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)
_CAPACITY, _FLOWS = click.IntRange(16, 8_000_000), click.IntRange(16, 2**26)

_FLAGS: list[click.Parameter] = [
    _flag(
        "--node-name",
        str,
        _default_node_name,
        "This node's name.",
        show_default="$NODE_NAME, or the host name",
    ),
    _flag("--kubeconfig", _FILE, None, "Credentials for the API server, if not the pod's own."),
    _flag(
        "--api-server",
        str,
        None,
        "The API server's real address, for clusters without kube-proxy.",
        metavar="URL",
    ),
    _flag(
        "--manifests", click.Path(path_type=Path), None, "Follow this folder's objects, and no API server."
    ),
    _flag("--backend", click.Choice(["auto", "ebpf", "netlink"]), "auto", "What forwards packets."),
    _flag(
        "--routing",
        click.Choice(["auto", "direct", "vxlan", "native"]),
        "auto",
        "How pods reach other nodes.",
    ),
    _flag("--vxlan-port", click.IntRange(1, 65535), 8473, "The tunnel's UDP port, the same on all nodes."),
    _flag("--vxlan-id", click.IntRange(1, 2**24 - 1), 219, "The tunnel's network id, the same on all nodes."),
    _flag(
        "--encryption",
        click.Choice(["off", "prefer", "require"]),
        "off",
        "Encrypt pods' traffic between nodes with WireGuard: where both ends can, or always.",
    ),
    _flag("--wireguard-port", click.IntRange(1, 65535), 8474, "The UDP port on which WireGuard listens."),
    _flag(
        "--cluster-cidr",
        CIDRS,
        (),
        "The range of all pod CIDRs, which --encryption require never reaches in the clear. Repeatable.",
        multiple=True,
        show_default="guessed",
    ),
    _flag(
        "--uplink",
        LINK_NAME,
        (),
        "A link to other machines. Repeatable.",
        multiple=True,
        show_default="detected",
    ),
    _flag("--mtu", click.IntRange(576, LARGEST_MTU), None, "The pods' MTU.", show_default="detected"),
    _flag("--pod-link", click.Choice(["veth", "netkit"]), "veth", "The kind of link that new pods get."),
    _flag("--services/--no-services", bool, True, "Carry Services, or leave them to kube-proxy."),
    _flag(
        "--nodeport-addresses",
        NODE_PORT_RANGES,
        (),
        "The node's addresses on which node ports open.",
        metavar="CIDR|primary",
        multiple=True,
        show_default="all",
    ),
    _flag(
        "--xdp",
        click.Choice(["off", "auto", "on"]),
        "off",
        "Forward from outside in the driver. Attaching resets some NICs.",
    ),
    _flag(
        "--host-rules",
        click.Choice(["apply", "skip"]),
        "apply",
        "Whether the node's netfilter rules before routing see Service traffic on eBPF.",
    ),
    _flag(
        "--masquerade", FAMILIES, "ipv4,ipv6", "Whose traffic leaves the cluster under the node's address."
    ),
    _flag("--non-masquerade-cidr", CIDRS, (), "Where pods keep their address. Repeatable.", multiple=True),
    _flag(
        "--masquerade-config",
        click.Path(readable=False, path_type=Path),
        None,
        "Follow this ip-masq-agent configuration.",
        metavar="FILE",
    ),
    _flag(
        "--network-policy",
        click.Choice(["enforce", "audit", "off"]),
        "enforce",
        "With audit, what policy denies is recorded and forwarded.",
    ),
    _flag("--secondary-icmp-types", ICMP_TYPES, "", "ICMP types that pass any MultiNetworkPolicy."),
    _flag("--secondary-icmpv6-types", ICMP_TYPES, "", "ICMPv6 types that pass any MultiNetworkPolicy."),
    _flag("--dns-cache/--no-dns-cache", bool, True, "Answer pods' repeated DNS queries in the kernel."),
    _flag(
        "--dns-cache-scope",
        click.Choice(["pod", "node"]),
        "pod",
        "Who is served a cached answer: the pod that was given it, or all of the node's.",
    ),
    _flag("--dns-max-ttl", DURATION, "5s", "The longest that an answer is cached."),
    _flag(
        "--domain-names-min-ttl",
        DURATION,
        "1m",
        "The least time for which a policy's domain name allows an address after its lookup.",
    ),
    _flag(
        "--dns-server",
        ADDRESSES,
        (),
        "Whose answers are cached, and teach the addresses of policies' domain names. Repeatable.",
        multiple=True,
        show_default="those of Service kube-system/kube-dns",
    ),
    _flag("--max-flows", _FLOWS, default_flows(), "Flows that the eBPF backend can track."),
    _flag(
        "--max-frontends", _CAPACITY, Limits.frontends, "Service addresses times ports, on the eBPF backend."
    ),
    _flag(
        "--max-backends", _CAPACITY, Limits.backends, "Endpoints of all Service ports, on the eBPF backend."
    ),
    _flag("--limit", LIMITS, (), "Set another capacity, such as pods=16384. Repeatable.", multiple=True),
    _flag("--tcp-idle-timeout", DURATION, "24h", "When a silent TCP connection is forgotten."),
    _flag("--flow-log", str, None, "Write a JSON line for each connection.", metavar="PATH|-"),
    _flag("--flow-log-max-size", SIZE, "100Mi", "The size at which the flow log is rotated."),
    _flag("--flow-log-max-files", click.IntRange(1, 1000), 5, "Files of the flow log, the current included."),
    _flag(
        "--log-level",
        click.Choice(["debug", "info", "warning", "error"]),
        "info",
        "The least that is logged.",
    ),
    _flag("--log-format", click.Choice(["text", "json"]), "text", "The log's form."),
    _flag("--metrics-bind-address", BIND_ADDRESS, "127.0.0.1:19249", "Serves /metrics, /livez and /readyz."),
    _flag(
        "--metrics-on-node-address/--no-metrics-on-node-address",
        bool,
        False,
        "Serve them on that port of the Node's first address too, once it has one.",
    ),
    _flag(
        "--max-service-series",
        click.IntRange(0, 1_000_000),
        9000,
        "The most series in /metrics that name a Service. The rest is summed.",
    ),
    _flag("--healthz-bind-address", BIND_ADDRESS, ":10256", "Serves kube-proxy's /healthz and /livez."),
    _flag("--cni-conf-dir", _FOLDER, CNI_CONF_DIR, "Where the runtime looks for CNI configuration."),
    _flag("--cni-bin-dir", _FOLDER, CNI_BIN_DIR, "Where the runtime looks for CNI plugins."),
    _flag("--state-dir", _FOLDER, STATE_DIR, "Sockets and address assignments."),
    _flag("--bpffs-dir", _FOLDER, BPFFS_DIR, "Pinned maps and programs."),
    _flag("--pod-dir", _FOLDER, None, "In a DaemonSet: a folder of the pod's own, in memory."),
]

COMMAND = click.version_option(package_name="dataplane-agent")(
    click.Command(
        "dataplane-agent",
        params=_FLAGS,
        help="Network this Kubernetes node: its pods, Services, masquerade and policy.\n\n"
        "Each flag can also be set in the environment: --node-name is DATAPLANE_NODE_NAME.",
        context_settings={
            "show_default": True,
            "max_content_width": 110,
            "help_option_names": ["-h", "--help"],
        },
    )
)


def parse_options(arguments: Sequence[str]) -> Options:
    """Parse the command line. Raises click's UsageError for a bad value, and its Exit after --help."""
    options = Options(**COMMAND.make_context(COMMAND.name, list(arguments)).params)
    if options.manifests and (options.kubeconfig or options.api_server):
        raise click.UsageError(
            "--manifests takes the place of --kubeconfig and --api-server; give one source"
        )
    if options.encryption != "off" and options.wireguard_port == options.vxlan_port:
        raise click.UsageError(f"--wireguard-port and --vxlan-port are both {options.vxlan_port}")
    if not options.node_name.strip():
        raise click.UsageError("--node-name is empty")
    return options
