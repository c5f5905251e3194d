"""The tunnel's link as the kernel has it."""

from typing import NamedTuple

from pyroute2.netlink.rtnl import RTM_GETLINK

from dataplane.addresses import Address
from dataplane.kernel.nlmsg import attributes, dump, pack_attribute, text
from dataplane.kernel.rtnl_read import IFINFOMSG, IFLA_IFNAME, unpack_address
from dataplane.kernel.tags import TUNNEL_NAME

_LINK_INFO, _INFO_KIND, _INFO_DATA = 18, 1, 2
_VXLAN_LOCAL, _VXLAN_PORT, _VXLAN_LOCAL6 = 4, 15, 17


class TunnelLink(NamedTuple):
    ifindex: int
    address: Address
    port: int


def read_tunnel_link() -> TunnelLink | None:
    only_vxlan = pack_attribute(_LINK_INFO, pack_attribute(_INFO_KIND, b"vxlan\0"))
    for (_, ifindex, _), link in dump(RTM_GETLINK, IFINFOMSG, selectors=only_vxlan):
        if text(link[IFLA_IFNAME]) == TUNNEL_NAME:
            vxlan = attributes(attributes(link.get(_LINK_INFO, b"")).get(_INFO_DATA, b""))
            if address := unpack_address(vxlan.get(_VXLAN_LOCAL) or vxlan.get(_VXLAN_LOCAL6)):
                return TunnelLink(ifindex, address, int.from_bytes(vxlan[_VXLAN_PORT], "big"))
    return None
