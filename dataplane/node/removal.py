"""Finding the links, routes and neighbours that the agent made under any backend."""

import errno
import socket
from collections.abc import Collection
from contextlib import closing
from functools import partial

from pyroute2 import IPRoute

from dataplane.addresses import Address, Network
from dataplane.kernel import rtnl_read
from dataplane.kernel.nlmsg import explained
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import TUNNEL_NAME
from dataplane.leftover import Leftover
from dataplane.node.tables import read_routes
from dataplane.node.veth import is_pod_link


def pod_links() -> list[str]:
    return [name for _, name in socket.if_nameindex() if is_pod_link(name)]


def leftovers(iproute: IPRoute, pod_addresses: Collection[Address]) -> list[Leftover]:
    """List what an uninstall must remove. Addresses, neighbours and pods' routes go with their links."""
    tunnel = [name for _, name in socket.if_nameindex() if name == TUNNEL_NAME]
    return [
        *(Leftover("route", str(cidr), partial(_delete_route, cidr)) for cidr in read_routes()),
        *(Leftover("link", name, partial(_delete_link, iproute, name)) for name in (*pod_links(), *tunnel)),
        # These answer for our pods on a previous CNI's bridge, which is not ours to delete.
        *(
            Leftover("proxy neighbour", str(address), partial(delete_proxy_neighbour, ifindex, address))
            for ifindex, address in rtnl_read.proxy_neighbours()
            if address in pod_addresses
        ),
    ]


def _delete_route(cidr: Network) -> None:
    with closing(Writer()) as writer, explained(f"delete the route {cidr}", tolerate=(errno.ESRCH,)):
        writer.delete_route(cidr)


def delete_proxy_neighbour(ifindex: int, address: Address) -> None:
    gone = (errno.ENOENT, errno.ENODEV)
    with closing(Writer()) as writer, explained(f"stop answering for {address}", tolerate=gone):
        writer.delete_proxy_neighbour(ifindex, address)


def _delete_link(iproute: IPRoute, name: str) -> None:
    with explained(f"delete {name}", tolerate=(errno.ENODEV,)):
        iproute.link("del", ifname=name)
