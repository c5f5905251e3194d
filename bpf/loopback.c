// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The hook on `lo`, for the node dialling a Service at one of its own addresses, and the hook that leads a
// previous CNI's pods there.
#include "lib/forward.h"
#include "lib/fragment.h"
#include "lib/service.h"

int to_loopback(struct __sk_buff *skb)
{
    return handle_packet(skb, HOOK_TO_LOOPBACK, ETHERNET_LINK);
}

// Whether a previous CNI's pod sends this to a Service at the node's address, or in reply from one.
INLINE bool is_for_service_on_node(struct __sk_buff *skb, struct packet_context *packet)
{
    struct tuple *tuple = &packet->headers.tuple;
    if (!parse_with_ports(skb, packet) || place_of(&tuple->destination, tuple->ipv6) != PLACE_THIS_NODE ||
        place_of(&tuple->source, tuple->ipv6) != PLACE_LOCAL_PODS || pod_of(&tuple->source) ||
        is_ipv4_loopback(&tuple->destination))
        return false;
    struct flow *flow = find_flow(tuple, &packet->flow);
    if (!(flow ? flow->to_service : may_open(&packet->headers) && find_serving_frontend(skb, tuple)))
        return false;
    // The packet will skip rp_filter.
    return look_up_route(skb, packet, &tuple->destination, &tuple->source) != ROUTE_NONE &&
           packet->route.ifindex == skb->ifindex;
}

// Runs on what a previous CNI's pods send. What is addressed to the node would cross no other hook.
int from_old_pod(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings || skb->pkt_type != PACKET_FOR_THIS_HOST || skb->vlan_present)
        return PASS;
    begin_packet(packet, settings, HOOK_TO_LOOPBACK, ETHERNET_LINK);
    const mac_t loopback = {};
    if (!is_for_service_on_node(skb, packet) || !write_macs(skb, &loopback, &loopback))
        return PASS;
    skb->tc_index = 0;
    return bpf_redirect(LOOPBACK_IFINDEX, 0);
}
