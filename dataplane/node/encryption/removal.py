"""Finding what encryption has left on the node."""

import logging
from contextlib import closing
from functools import partial

from pyroute2 import IPRoute

from dataplane.errors import DataplaneError
from dataplane.kernel import sysctl
from dataplane.kernel.links import index_of
from dataplane.kernel.netfilter.removal import nftables_table
from dataplane.kernel.rtnl_read import link_named
from dataplane.kernel.rtnl_write import Writer
from dataplane.kernel.tags import WIREGUARD_NAME
from dataplane.leftover import Leftover
from dataplane.node.encryption import guard
from dataplane.node.encryption.routes import TABLES, EncryptionRoutes
from dataplane.node.encryption.rules import read_rules, write_rules
from dataplane.node.encryption.wireguard import remove_link
from dataplane.problems import Problems

log = logging.getLogger(__name__)

SYSCTL_OWNER = "encryption"


def leftovers(iproute: IPRoute) -> list[Leftover]:
    found = nftables_table(guard.TABLE_NAME)
    with closing(Writer()) as writer:
        if read_rules(iproute) or EncryptionRoutes(writer, Problems(log)).read():
            names = " and ".join(map(str, TABLES))
            found.append(Leftover("routing table", names, partial(_remove_routing, iproute)))
    if index_of(WIREGUARD_NAME) and link_named(WIREGUARD_NAME).kind == "wireguard":
        found.append(Leftover("link", WIREGUARD_NAME, partial(remove_link, iproute)))
    return [*found, *sysctl.leftovers(SYSCTL_OWNER)]


def _remove_routing(iproute: IPRoute) -> None:
    write_rules(iproute, ())
    with closing(Writer()) as writer:
        EncryptionRoutes(writer, problems := Problems(log)).reconcile()
    if lines := problems.lines():
        raise DataplaneError(lines[0])
