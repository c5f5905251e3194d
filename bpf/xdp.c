// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Forwards established flows from outside to another node, in the driver. All else goes up to tc, which also
// opens these flows, revalidates them and finds their next hop.
#define BPF_LICENSE GPL
#define XDP

#include "lib/rewrite.h"
#include "lib/flow_cache.h"

// Whether the packet leaves by the link that it came in on, and needs nothing that only tc can do.
INLINE bool can_forward_at_xdp(struct xdp_md *ctx, const struct packet_context *packet,
                               const struct side *side)
{
    const struct headers *headers = &packet->headers;
    const struct hop *hop = &side->hop;
    return side->valid_epoch == packet->epoch && hop->kind == HOP_NETWORK &&
           hop->ifindex == ctx->ingress_ifindex && is_sent_to(ctx, &hop->source_mac) &&
           !is_opening(headers) && headers->ttl > 1 && headers->length <= hop->mtu;
}

int dataplane_xdp(struct xdp_md *ctx)
{
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    u32 only = 0;
    struct encryption *encrypting = encryption.lookup(&only);
    // Only tc checks that a packet was encrypted.
    if (!packet || !settings || !encrypting || encrypting->is_required)
        return XDP_PASS;
    packet->headers.network_offset = ETH_HLEN;
    if (!fast_parse(ctx, &packet->headers))
        return XDP_PASS;
    packet->headers.tuple.origin = ORIGIN_NETWORK;
    struct flow *flow = find_flow_cached(packet);
    if (!flow)
        return XDP_PASS;
    read_clock(packet, settings);
    struct side *side = own_side(flow, &packet->flow), *other = other_side(flow, &packet->flow);
    if (!can_forward_at_xdp(ctx, packet, side))
        return XDP_PASS;

    record_packet(packet, flow, side, other);
    decrement_ttl(ctx, &packet->headers);
    if (rewrite(ctx, &packet->headers, &other->key) &&
        write_macs(ctx, &side->hop.destination_mac, &side->hop.source_mac) &&
        is_same_flow(flow, &packet->flow))
        return XDP_TX;
    count_drop(DROP_NO_FLOW);
    return XDP_DROP;
}
