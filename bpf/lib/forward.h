// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Sending a flow's packet on its way.
#include "flow.h"
#include "rewrite.h"
#include "route.h"
#include "tunnel.h"

// Whether we stand in for the node as a router. What comes from the stack has been routed already.
INLINE bool is_routed_by_us(enum origin origin, const struct hop *hop)
{
    return origin != ORIGIN_STACK && (hop->kind == HOP_POD || hop->kind == HOP_NETWORK);
}

INLINE bool is_too_big(struct __sk_buff *skb, const struct headers *headers, const struct hop *hop)
{
    if (!hop->mtu || headers->length <= hop->mtu)
        return false;
    // A super-packet is judged by the segments that it will be cut into.
    if (skb->gso_size && headers->payload_offset - ETH_HLEN + skb->gso_size <= hop->mtu)
        return false;
    // The tunnel fragments its own packets, which serves where the stack would have fragmented ours.
    struct settings *settings = get_settings();
    bool tunnelled = settings && hop->ifindex == settings->tunnel_ifindex;
    return !tunnelled || !(headers->may_fragment || headers->tuple.origin == ORIGIN_STACK);
}

INLINE bool write_macs(struct __sk_buff *skb, const mac_t *destination, const mac_t *source)
{
    mac_t *macs = bytes_at(skb, 0, 2 * sizeof(mac_t));
    if (!macs)
        return false;
    __builtin_memcpy(__builtin_assume_aligned(&macs[0], 2), __builtin_assume_aligned(destination, 2),
                     ETH_ALEN);
    __builtin_memcpy(__builtin_assume_aligned(&macs[1], 2), __builtin_assume_aligned(source, 2), ETH_ALEN);
    return true;
}

// `just_routed` says that `work->route` is this packet's.
INLINE int forward(struct __sk_buff *skb, struct work *work, enum origin origin, const struct hop *hop,
                   bool just_routed)
{
    u8 kind = hop->kind;
    if (kind == HOP_CONTINUE ||
        (kind == HOP_REINJECT && origin == ORIGIN_NETWORK && hop->ifindex == skb->ifindex))
        return PASS;
    if (is_routed_by_us(origin, hop))
        decrement_ttl(skb, work->headers.tuple.ipv6);
    if (!write_macs(skb, &hop->destination_mac, &hop->source_mac))
        return drop(DROP_MALFORMED);
    // Straight into the pod's namespace, which only works from an ingress hook.
    if (kind == HOP_POD && origin != ORIGIN_STACK)
        return bpf_redirect_peer(hop->ifindex, 0);
    skb->tc_index = ALREADY_HANDLED;
    if (kind == HOP_NETWORK && just_routed)
        return redirect_to_next_hop(work);
    return bpf_redirect(hop->ifindex, kind == HOP_REINJECT ? BPF_F_INGRESS : 0);
}

INLINE int deliver(struct __sk_buff *skb, struct work *work, enum origin origin, struct flow *flow,
                   bool just_routed)
{
    struct headers *headers = &work->headers;
    struct side *side = own_side(flow, &work->flow), *other = other_side(flow, &work->flow);
    if (headers->ttl <= 1 && is_routed_by_us(origin, &side->hop))
        return refuse(skb, work, DROP_TTL_EXCEEDED);
    if (is_too_big(skb, headers, &side->hop)) {
        work->mtu = side->hop.mtu;
        return refuse(skb, work, DROP_TOO_BIG);
    }
    record_packet(work, flow, side, other);
    if (flow->translated && !rewrite(skb, headers, &other->key))
        return drop(DROP_MALFORMED);
    int action = forward(skb, work, origin, &side->hop, just_routed);
    // Had the slot gone to another flow meanwhile, the packet would now be addressed to a stranger.
    return still_holds(flow, &work->flow) ? action : drop(DROP_NO_FLOW);
}

// Every hook's way for a packet. All but an established flow's leave it for a later stage.
INLINE int handle(struct __sk_buff *skb, enum hook hook)
{
    struct work *work = get_work();
    struct settings *settings = get_settings();
    if (!work || !settings)
        return drop(DROP_INTERNAL);
    work->hook = hook;
    work->headers.tuple.origin = origin_at(hook);
    read_clock(work, settings);
    if (!parse_usual(skb, &work->headers))
        return go_to(skb, STAGE_UNUSUAL);

    struct flow *flow = find_flow(&work->headers.tuple, &work->flow);
    if (!flow)
        return !at_pod(work) && is_tunnel_packet(&work->headers.tuple, settings) ? PASS
                                                                                 : go_to(skb, STAGE_OPEN);
    struct side *side = own_side(flow, &work->flow);
    if (side->reviewed != work->epoch || is_opening(&work->headers) ||
        (hook == FROM_POD && side->pod != skb->ifindex))
        return go_to(skb, STAGE_REVIEW);
    return deliver(skb, work, origin_at(hook), flow, false);
}
