// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The hooks on the node's end of each pod's veth.
#include "lib/forward.h"

// Runs on all that a pod sends.
int from_pod(struct __sk_buff *skb)
{
    if (skb->tc_index == BOUND_FOR_POD) {
        skb->tc_index = 0;
        // The frame has the pod's MAC, so kernels before 6.15 would keep it marked as being for another host.
        bpf_skb_change_type(skb, PACKET_FOR_THIS_HOST);
        return bpf_redirect_peer(skb->ifindex, 0);
    }
    // A pod must not choose its tc_index, which can skip our next hook, nor a VLAN.
    skb->tc_index = 0;
    if (!is_plain_frame(skb))
        return drop_unrecorded(DROP_UNSUPPORTED_PROTOCOL);
    return handle_packet(skb, HOOK_FROM_POD, ETHERNET_LINK);
}

// Runs on what the node's stack sends to a pod.
int to_pod(struct __sk_buff *skb)
{
    return was_handled(skb) ? PASS : handle_packet(skb, HOOK_TO_POD, ETHERNET_LINK);
}
