// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// The hooks on the node's links to other machines. Tagged frames belong to a VLAN link, which has
// hooks of its own if it is an uplink.
#include "lib/fragment.h"
#include "lib/icmp.h"
#include "lib/service.h"

#define VLAN_ID 0xfff

// Whether the frame belongs to a VLAN link. A tag with VLAN 0 only carries a priority.
INLINE bool is_of_a_vlan(struct __sk_buff *skb)
{
    return skb->vlan_present && (skb->vlan_tci & VLAN_ID);
}

// Whether an arriving packet is this hook's to handle. It also takes off a priority tag, and does not return
// for a packet that has come in only to be routed.
INLINE bool is_for_this_link(struct __sk_buff *skb)
{
    if (skb->tc_index == TO_BE_ROUTED)
        stages.call(skb, STAGE_REROUTE);
    if (was_handled(skb) || is_of_a_vlan(skb) || skb->pkt_type != PACKET_FOR_THIS_HOST)
        return false;
    if (skb->vlan_present)
        bpf_skb_vlan_pop(skb);
    return true;
}

// Passes the packet to `stage_uplink`. If that is missing, `go_to` would read the hook from the packet
// context, which is still another packet's, so this makes the tail call itself.
INLINE int hand_to_stage(struct __sk_buff *skb, enum hook hook, u32 link)
{
    skb->cb[0] = hook;
    skb->cb[1] = link;
    stages.call(skb, STAGE_UPLINK);
    return PASS;
}

// Whether a leaving packet needs nothing of this hook. It does not return for a reply from the detour.
INLINE bool leaves_untouched(struct __sk_buff *skb)
{
    if (skb->tc_index == DETOURED_REPLY)
        stages.call(skb, STAGE_REROUTE);
    if (skb->tc_index != ALREADY_HANDLED && skb->tc_index != LEFT_AN_UPLINK)
        return is_of_a_vlan(skb);
    skb->tc_index = LEFT_AN_UPLINK;
    return true;
}

int from_uplink(struct __sk_buff *skb)
{
    if (!is_for_this_link(skb) || is_wireguard_frame(skb, true))
        return PASS;
    return handle_packet(skb, HOOK_FROM_UPLINK, ETHERNET_LINK);
}

int to_uplink(struct __sk_buff *skb)
{
    if (leaves_untouched(skb) || is_wireguard_frame(skb, false))
        return PASS;
    return hand_to_stage(skb, HOOK_TO_UPLINK, ETHERNET_LINK);
}

// These two are for links without Ethernet headers.
int from_ip_uplink(struct __sk_buff *skb)
{
    if (!is_for_this_link(skb))
        return PASS;
    return hand_to_stage(skb, HOOK_FROM_UPLINK, LINK_WITH_HEADER(link_header_length(skb)));
}

int to_ip_uplink(struct __sk_buff *skb)
{
    if (leaves_untouched(skb))
        return PASS;
    return hand_to_stage(skb, HOOK_TO_UPLINK, LINK_WITH_HEADER(link_header_length(skb)));
}

// Runs on what arrives by a GRE tunnel, which may still have its outer headers in front.
int from_gre_uplink(struct __sk_buff *skb)
{
    u32 length = skb->tc_index == STRIPPED_OF_GRE ? 0 : link_header_length(skb);
    if (!is_for_this_link(skb))
        return PASS;
    return hand_to_stage(skb, HOOK_FROM_UPLINK, LINK_WITH_HEADER(length ? BEHIND_GRE | length : 0));
}

// Runs on what arrives at an uplink that is a bridge.
int from_bridge(struct __sk_buff *skb)
{
    u32 link = skb->tc_index == SKIPPED_BRIDGE ? ETHERNET_LINK : BRIDGED_LINK;
    return is_for_this_link(skb) ? hand_to_stage(skb, HOOK_FROM_UPLINK, link) : PASS;
}

// Whether the packet is of a flow that we translate or redirect, or is an ICMP error about one.
INLINE bool must_skip_bridge(struct __sk_buff *skb, struct packet_context *packet,
                             const struct settings *settings)
{
    struct headers *headers = &packet->headers;
    if (!parse_with_ports(skb, packet) || is_opening(headers))
        return false;
    bool is_error = READ_ONCE(headers->content) == CONTENT_ICMP_ERROR;
    if (is_error && !parse_quoted(skb, packet, settings))
        return false;
    struct flow *flow = find_flow(is_error ? &packet->quoted_key : &headers->tuple, &packet->flow);
    if (flow)
        return flow->translated || own_side(flow, &packet->flow)->hop.kind != HOP_CONTINUE;
    // A Service's fragments skip the bridge too, which would reassemble them into a packet too big to send
    // on. But not if the bridge has rules of its own, since every new flow must pass those.
    return READ_ONCE(headers->fragment) != NOT_A_FRAGMENT && !settings->bridges_filter &&
           find_frontend(&headers->tuple);
}

// Lets some packets skip the bridge. With `bridge-nf-call-*` on, a bridge runs netfilter's prerouting before
// `from_bridge`. There a packet that we have yet to translate, or whose flow we redirect, is invalid.
int from_bridge_port(struct __sk_buff *skb)
{
    u32 port = skb->ifindex, *bridge = bridge_ports.lookup(&port);
    struct link *link = bridge ? find_link(*bridge) : NULL;
    struct packet_context *packet = get_packet_context();
    struct settings *settings = get_settings();
    if (!link || !packet || !settings || skb->vlan_present || !is_sent_to(skb, &link->mac))
        return PASS;
    begin_packet(packet, settings, HOOK_FROM_UPLINK, ETHERNET_LINK);
    return must_skip_bridge(skb, packet, settings) ? reenter(skb, *bridge, SKIPPED_BRIDGE) : PASS;
}

// One copy of `handle_packet` for the hooks above. It also keeps `to_uplink` free of writes: the kernel makes
// a shared packet writable on entering any program that may write to it.
int stage_uplink(struct __sk_buff *skb)
{
    return handle_packet(skb, skb->cb[0] == HOOK_FROM_UPLINK ? HOOK_FROM_UPLINK : HOOK_TO_UPLINK, skb->cb[1]);
}

INLINE bool has_ethernet(const struct link *link)
{
    const u16 *mac = (const u16 *)&link->mac;
    return mac[0] | mac[1] | mac[2];
}

// Whether a routing rule for the packet's source changes its way. Leaves that way in `packet->route`.
INLINE bool is_routed_by_source(struct __sk_buff *skb, struct packet_context *packet)
{
    const struct tuple *tuple = &packet->headers.tuple;
    const address_t anyone = {};
    if (look_up_route(skb, packet, &anyone, &tuple->destination) == ROUTE_NONE)
        return false;
    u32 link = packet->route.ifindex;
    address_t next_hop = *(address_t *)packet->route.ipv6_dst;
    return look_up_route(skb, packet, &tuple->source, &tuple->destination) != ROUTE_NONE &&
           (link != packet->route.ifindex || !same_address(&next_hop, (address_t *)packet->route.ipv6_dst));
}

// Routes a packet that is translated already. The stack has routed a reply from the detour by the detour's
// address, whereas the fast path routes by the Service's. So routing rules for the Service's address are
// applied here, unless the packet has a mark, which has then chosen its route.
int stage_reroute(struct __sk_buff *skb)
{
    bool is_detoured = skb->tc_index == DETOURED_REPLY;
    skb->tc_index = LEFT_AN_UPLINK;
    struct packet_context *packet = get_packet_context();
    struct link *link = find_link(skb->ifindex);
    if (!packet || !link || (is_detoured && skb->mark))
        return is_detoured ? PASS : drop_unrecorded(DROP_INTERNAL);
    struct headers *headers = &packet->headers;
    headers->network_offset = has_ethernet(link) ? ETH_HLEN : 0;
    bool has_route = parse_outer_ip(skb, headers) &&
                     (is_detoured ? is_routed_by_source(skb, packet)
                                  : look_up_route(skb, packet, &headers->tuple.source,
                                                  &headers->tuple.destination) != ROUTE_NONE);
    if (!has_route || !ensure_ethernet(skb, headers))
        return is_detoured ? PASS : drop_unrecorded(DROP_NO_ROUTE);
    return send_by_route(skb, packet, is_detoured ? ORIGIN_STACK : ORIGIN_NETWORK);
}
