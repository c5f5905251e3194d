// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Forwards a pod's established flows to other nodes while the pod sends, which spares them the queue of the
// link's other end. All else goes on to `from_pod`, which also opens these flows and revalidates them.
#define BPF_LICENSE GPL

#include "lib/rewrite.h"
#include "lib/flow_cache.h"
#include "lib/mtu.h"
#include "lib/tags.h"

// Whether the packet is the pod's own, leaves the node, and needs nothing that only the stages can do.
INLINE bool can_forward_from_netkit(struct __sk_buff *skb, const struct packet_context *packet,
                                    const struct side *side)
{
    return side->valid_epoch == packet->epoch && side->pod == skb->ifindex && side->hop.kind == HOP_NETWORK &&
           packet->headers.ttl > 1 && !is_too_big(skb, &packet->headers, &side->hop);
}

// The kernel shows it the index of the node's end.
int from_netkit_pod(struct __sk_buff *skb)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings || !is_plain_frame(skb))
        return PASS;
    struct headers *headers = &packet->headers;
    headers->network_offset = ETH_HLEN;
    headers->tuple.origin = ORIGIN_POD;
    if (!fast_parse(skb, headers) || is_opening(headers) || is_pods_dns_query(&headers->tuple))
        return PASS;
    struct flow *flow = find_flow_cached(packet);
    if (!flow)
        return PASS;
    read_clock(packet, settings);
    struct side *side = own_side(flow, &packet->flow), *other = other_side(flow, &packet->flow);
    if (!can_forward_from_netkit(skb, packet, side))
        return PASS;

    record_packet(packet, flow, side, other);
    decrement_ttl(skb, headers);
    if ((flow->translated && !rewrite(skb, headers, &other->key)) ||
        !write_macs(skb, &side->hop.destination_mac, &side->hop.source_mac))
        return drop_unrecorded(DROP_MALFORMED);
    skb->tc_index = ALREADY_HANDLED;
    int action = bpf_redirect(side->hop.ifindex, 0);
    return is_same_flow(flow, &packet->flow) ? action : drop_unrecorded(DROP_NO_FLOW);
}
