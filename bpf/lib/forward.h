// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The fast path, and sending a flow's packet on its way. Start at `handle_packet`.
#include "detour.h"
#include "encryption.h"
#include "previous_table.h"
#include "flow_cache.h"
#include "mtu.h"
#include "tunnel.h"

// Whether we stand in for the node as a router. What comes from the stack has been routed already.
INLINE bool is_routed_by_us(enum origin origin, const struct hop *hop)
{
    return origin != ORIGIN_STACK && (hop->kind == HOP_POD || hop->kind == HOP_NETWORK);
}

// Whether a packet that is too big comes from a socket of the node's that would learn no path MTU for it: one
// that has sent to an IPv6 address of the node's, or a server that answers a previous CNI's pod.
INLINE bool is_fragmented_by_stack(struct __sk_buff *skb, const struct packet_context *packet)
{
    return packet->hook == HOOK_TO_LOOPBACK && !skb->ingress_ifindex &&
           (packet->headers.tuple.ipv6 || is_reply(packet));
}

// Whether a packet that is too big may go all the same. WireGuard fragments its outer packets, as does the
// tunnel over IPv4, so they take what the stack would have fragmented.
INLINE bool is_fragmented_by_link(const struct headers *headers, const struct hop *hop)
{
    struct settings *settings = get_settings();
    bool fragments =
        is_wireguard_link(hop->ifindex) ||
        (settings && hop->ifindex == settings->tunnel_ifindex && is_ipv4_mapped(&settings->tunnel_address));
    return fragments && (headers->may_fragment || headers->tuple.origin == ORIGIN_STACK);
}

// Sends the packet to the next hop in `packet->route`. If it had to wait for that hop's MAC, the kernel would
// then send it by the route that the stack gave it. So such a packet first re-enters a link, which clears
// that route.
INLINE int send_by_route(struct __sk_buff *skb, struct packet_context *packet, enum origin origin)
{
    if (origin == ORIGIN_STACK && packet->route_lacks_mac && find_link(packet->route.ifindex))
        return reenter(skb, packet->route.ifindex, TO_BE_ROUTED);
    skb->tc_index = ALREADY_HANDLED;
    return redirect_to_next_hop(packet);
}

// Sends a rewritten packet to its hop. `just_routed` says that `packet->route` is this packet's. A packet
// that was `translated` on a bridge re-enters it, so that conntrack forgets the addresses that it saw before.
INLINE int forward(struct __sk_buff *skb, struct packet_context *packet, enum origin origin,
                   const struct hop *hop, bool translated, bool just_routed)
{
    u8 kind = hop->kind;
    if (kind == HOP_CONTINUE && packet->hook == HOOK_TO_UPLINK)
        skb->tc_index = LEFT_AN_UPLINK;
    if (kind == HOP_CONTINUE ||
        (kind == HOP_REINJECT && origin == ORIGIN_NETWORK && hop->ifindex == skb->ifindex))
        return translated && packet->bridged ? reenter(skb, skb->ifindex, ALREADY_HANDLED) : PASS;
    if (is_routed_by_us(origin, hop))
        decrement_ttl(skb, &packet->headers);
    if (!ensure_ethernet(skb, &packet->headers))
        return drop_unrecorded(DROP_UNSUPPORTED_PROTOCOL);
    if (!write_macs(skb, &hop->destination_mac, &hop->source_mac))
        return drop_unrecorded(DROP_MALFORMED);
    if (kind == HOP_POD && !hop->shaped) {
        if (origin != ORIGIN_STACK)
            return bpf_redirect_peer(hop->ifindex, 0);
        // `bpf_redirect_peer` only works from an ingress hook, so `from_pod` does it. Sending on the veth
        // would drop what exceeds its MTU.
        skb->tc_index = BOUND_FOR_POD;
        return bpf_redirect(hop->ifindex, BPF_F_INGRESS);
    }
    if (kind == HOP_NETWORK && just_routed)
        return send_by_route(skb, packet, origin);
    skb->tc_index = ALREADY_HANDLED;
    return bpf_redirect(hop->ifindex, kind == HOP_REINJECT ? BPF_F_INGRESS : 0);
}

// Counts, rewrites and forwards a packet of `flow`. It leaves as the reverse of `reply`.
INLINE int deliver(struct __sk_buff *skb, struct packet_context *packet, enum origin origin,
                   struct flow *flow, const struct tuple *reply, bool just_routed)
{
    struct headers *headers = &packet->headers;
    struct side *side = own_side(flow, &packet->flow), *other = other_side(flow, &packet->flow);
    if (headers->ttl <= 1 && is_routed_by_us(origin, &side->hop))
        return refuse(skb, packet, DROP_TTL_EXCEEDED);
    if (is_too_big(skb, headers, &side->hop)) {
        if (is_fragmented_by_stack(skb, packet))
            return go_to(skb, STAGE_FRAGMENT);
        packet->exceeded_mtu = side->hop.mtu;
        if (!is_fragmented_by_link(headers, &side->hop))
            return refuse(skb, packet, DROP_TOO_BIG);
    }
    record_packet(packet, flow, side, other);
    if (flow->translated && !rewrite(skb, headers, reply))
        return drop_unrecorded(DROP_MALFORMED);
    int action = forward(skb, packet, origin, &side->hop, flow->translated, just_routed);
    // Had the slot gone to another flow meanwhile, the packet would now have that flow's addresses.
    return is_same_flow(flow, &packet->flow) ? action : drop(skb, packet, DROP_NO_FLOW);
}

// Whether this is one of the two busiest kinds of the node's own traffic, which can skip `decide`: an open
// connection on loopback, or the outer packets of the tunnel and of WireGuard.
INLINE bool needs_no_flow(struct packet_context *packet, const struct settings *settings, enum hook hook)
{
    if (hook == HOOK_TO_LOOPBACK)
        return !may_open(&packet->headers) && !get_previous_index();
    return (hook == HOOK_FROM_UPLINK || hook == HOOK_TO_UPLINK) &&
           (is_tunnel_packet(&packet->headers.tuple, settings) ||
            is_wireguard_packet(&packet->headers.tuple));
}

INLINE void begin_packet(struct packet_context *packet, const struct settings *settings, enum hook hook,
                         u32 link)
{
    read_clock(packet, settings);
    packet->hook = hook;
    packet->headers.tuple.origin = origin_at(hook);
    set_link_type(packet, link);
}

// The fast path of every hook: parse, find the flow, deliver. Any packet that is not of an established flow
// leaves it for a stage.
INLINE int handle_packet(struct __sk_buff *skb, enum hook hook, u32 link)
{
    // During an upgrade, the next load takes the packet. Hooks are replaced one by one, and this moves them
    // all at once.
    skb->cb[0] = hook;
    skb->cb[1] = link;
    stages.call(skb, STAGE_SUCCESSOR);

    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!packet || !settings)
        return drop_unrecorded(DROP_INTERNAL);
    begin_packet(packet, settings, hook, link);
    if (!fast_parse(skb, &packet->headers))
        return go_to(skb, STAGE_SLOW_PARSE);
    if (hook == HOOK_FROM_POD && is_pods_dns_query(&packet->headers.tuple))
        return go_to(skb, STAGE_DNS_QUERY);
    if (hook == HOOK_FROM_UPLINK && arrives_unencrypted(skb, packet, settings))
        return drop(skb, packet, DROP_UNENCRYPTED);

    struct flow *flow = find_flow_cached(packet);
    if (!flow)
        return needs_no_flow(packet, settings, hook) ? PASS : go_to(skb, STAGE_DECIDE);
    struct side *side = own_side(flow, &packet->flow);
    if (must_strip_gre(link, &side->hop))
        return strip_gre(skb);
    if (side->valid_epoch != packet->epoch || is_opening(&packet->headers) ||
        (hook == HOOK_FROM_POD && side->pod != skb->ifindex))
        return go_to(skb, STAGE_REVALIDATE);
    return deliver(skb, packet, origin_at(hook), flow, &other_side(flow, &packet->flow)->key, false);
}
