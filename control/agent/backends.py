"""Choosing and opening the backend."""

from pyroute2 import IPRoute

from control.agent.options import Options
from dataplane.backend import Backend
from dataplane.ebpf.backend import EbpfBackend
from dataplane.ebpf.limits import Limits
from dataplane.ebpf.loader import load
from dataplane.ebpf.xdp import XdpMode
from dataplane.nftables.backend import NetlinkBackend
from dataplane.problems import Problems


def open_backend(options: Options, netlink: IPRoute, problems: Problems) -> Backend:
    if options.backend == "netlink":
        return NetlinkBackend(netlink, problems, options.tcp_idle_timeout)
    limits = Limits(options.max_flows, options.max_frontends, options.max_backends)
    return EbpfBackend(
        load(options.bpffs_dir, limits), netlink, problems, options.tcp_idle_timeout, XdpMode(options.xdp)
    )
