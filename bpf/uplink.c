// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The hooks on the node's links to other machines. Tagged frames belong to a VLAN link, which has
// hooks of its own if it is an uplink.
#include "lib/forward.h"

#define VLAN_ID 0xfff

// VLAN 0 only carries a priority.
INLINE bool is_of_a_vlan(struct __sk_buff *skb)
{
    return skb->vlan_present && (skb->vlan_tci & VLAN_ID);
}

int from_uplink(struct __sk_buff *skb)
{
    if (was_handled(skb) || is_of_a_vlan(skb) || skb->pkt_type != PACKET_FOR_THIS_HOST)
        return PASS;
    if (skb->vlan_present)
        bpf_skb_vlan_pop(skb);
    return handle(skb, HOOK_FROM_UPLINK);
}

int to_uplink(struct __sk_buff *skb)
{
    if (skb->tc_index == ALREADY_HANDLED || skb->tc_index == LEFT_AN_UPLINK) {
        skb->tc_index = LEFT_AN_UPLINK;
        return PASS;
    }
    // Not `go_to`: if the stage is missing, that asks `work` for the hook, which is still another packet's.
    if (!is_of_a_vlan(skb))
        stages.call(skb, STAGE_TO_UPLINK);
    return PASS;
}

// Apart, as the kernel makes a shared packet writable on entering any program that may write to it.
int stage_to_uplink(struct __sk_buff *skb)
{
    return handle(skb, HOOK_TO_UPLINK);
}
