// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The hooks on the node's links to other machines. Tagged frames belong to a VLAN link, which has
// hooks of its own if it is an uplink.
#include "lib/forward.h"

int from_uplink(struct __sk_buff *skb)
{
    if (was_handled(skb) || skb->vlan_present || skb->pkt_type != PACKET_FOR_THIS_HOST)
        return PASS;
    return handle(skb, HOOK_FROM_UPLINK);
}

int to_uplink(struct __sk_buff *skb)
{
    if (was_handled(skb) || skb->vlan_present)
        return PASS;
    return handle(skb, HOOK_TO_UPLINK);
}
