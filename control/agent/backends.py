"""Opening each backend as the flags ask."""

from pyroute2 import IPRoute

from control.agent.options import Options
from dataplane.backend import Backend
from dataplane.ebpf.backend import EbpfBackend
from dataplane.ebpf.loader import load
from dataplane.ebpf.xdp import XdpMode
from dataplane.nftables.backend import NetlinkBackend
from dataplane.problems import Problems


def open_netlink(options: Options, netlink: IPRoute, problems: Problems) -> Backend:
    return NetlinkBackend(netlink, problems, options.tcp_idle_timeout, options.state_dir)


def open_ebpf(options: Options, netlink: IPRoute, problems: Problems) -> Backend:
    return EbpfBackend(
        load(options.bpffs_dir, options.map_limits),
        netlink,
        problems,
        options.tcp_idle_timeout,
        XdpMode(options.xdp),
        beside_proxy=not options.services,
        skips_host_rules=options.host_rules == "skip",
    )
