// SPDX-License-Identifier: GPL-2.0-only OR Apache-2.0
// Checks that a known flow is still right. Each direction is checked once an epoch, off the fast path.
#include "decide.h"
#include "sctp.h"

#define RESEND_PAUSE (2 * SECOND) // TCP has waited for some six seconds when its pauses get this long
#define SILENT_EPOCHS 3           // each lasts a second, or less while the agent changes maps

// Whether a masqueraded flow keeps its source now that it is routed into WireGuard. A peer node would go on
// answering the node's address in the clear, so such a flow ends once encryption is required.
INLINE bool may_move_to_wireguard(struct __sk_buff *skb, const struct tuple *reply)
{
    return is_wireguard_link(skb->ifindex) &&
           (!requires_encryption() || place_of(&reply->source, reply->ipv6) == PLACE_PEER_PODS);
}

// Whether a masqueraded flow's source is no longer right: the address has left the node, or the stack now
// routes the flow out of another link.
INLINE bool has_lost_address(struct __sk_buff *skb, const struct packet_context *packet,
                             const struct flow *flow)
{
    if (!flow->masqueraded || is_reply(packet))
        return false;
    const struct hop *hop = &flow->sides[ORIGINAL].hop;
    const struct tuple *reply = &flow->sides[REPLY].key;
    return (hop->kind == HOP_CONTINUE && hop->ifindex != skb->ifindex &&
            !may_move_to_wireguard(skb, reply)) ||
           place_of(&reply->destination, reply->ipv6) != PLACE_THIS_NODE;
}

// Whether the node has stopped using its own UDP flow. Other software's NAT has no socket, so its flows are
// told by their silence.
INLINE bool is_abandoned(struct __sk_buff *skb, const struct packet_context *packet, const struct flow *flow)
{
    const struct tuple *reply = &packet->headers.tuple;
    return reply->protocol == IPPROTO_UDP &&
           packet->epoch - flow->sides[ORIGINAL].valid_epoch > SILENT_EPOCHS &&
           place_of(&reply->destination, reply->ipv6) == PLACE_THIS_NODE && !socket_state(skb, reply);
}

// Whether a client dials a Service by what looks like a reply to the node's own flow. Whatever had the
// Service's port before leaves such a flow when it answers, and the client's packets keep it alive.
INLINE bool dials_past_own_flow(struct __sk_buff *skb, struct packet_context *packet, const struct flow *flow)
{
    return is_reply(packet) && !flow->translated && !flow->to_service &&
           find_serving_frontend(skb, &packet->headers.tuple) &&
           (is_sctp_init(skb, &packet->headers) || is_abandoned(skb, packet, flow));
}

// Why the flow must end, so that the packet is decided anew. END_OPEN if it may go on.
INLINE enum end_reason reason_to_end(struct __sk_buff *skb, struct packet_context *packet,
                                     const struct settings *settings, struct flow *flow)
{
    bool opening = is_opening(&packet->headers);
    if ((opening && is_closed(flow)) || has_expired(flow, settings, packet->now))
        return END_TIMEOUT;
    if (has_lost_pod(flow))
        return END_POD_REMOVED;
    if (has_lost_address(skb, packet, flow))
        return END_ADDRESS_CHANGED;
    if (dials_past_own_flow(skb, packet, flow))
        return END_BACKEND_CHANGED;
    // An open connection keeps its backend. A UDP flow may get another with each packet of its client, and an
    // SCTP client often opens its next association from the same port.
    bool may_move =
        !is_reply(packet) && packet->hook != HOOK_TO_POD &&
        (opening || packet->headers.tuple.protocol == IPPROTO_UDP || is_sctp_init(skb, &packet->headers));
    return may_move && !follows_service(skb, flow) ? END_BACKEND_CHANGED : END_OPEN;
}

// Whether a connection that was left untranslated, as it might predate its frontend, is retransmitting and
// has never been answered. Then it was a connection to the Service after all, and is to be reset.
INLINE bool has_no_server(const struct packet_context *packet, const struct flow *flow)
{
    const struct side *client = &flow->sides[ORIGINAL];
    if (flow->to_service | flow->saw_syn | flow->sides[REPLY].packets | packet->flow.side ||
        client->key.protocol != IPPROTO_TCP)
        return false;
    u32 end = sequence_end(&packet->headers);
    return end != packet->headers.sequence && (s32)(end - client->next_sequence) <= 0 &&
           (s64)(packet->now - flow->last_seen) > (s64)RESEND_PAUSE && find_frontend(&client->key);
}

// Whether a masqueraded flow has been rerouted to a link with another source address, where it would get no
// replies. An answered connection cannot change its source, so it waits for the old route to return.
INLINE bool needs_new_source(struct packet_context *packet, const struct flow *flow)
{
    if (!flow->masqueraded || is_reply(packet) ||
        (packet->headers.tuple.protocol != IPPROTO_UDP && flow->sides[REPLY].packets))
        return false;
    const struct tuple *reply = &flow->sides[REPLY].key;
    address_t *source = source_on(flow->sides[ORIGINAL].hop.ifindex, &reply->source, reply->ipv6);
    return source && !same_address(&reply->destination, source);
}

// Updates the link by which a flow's packets enter the stack. That must be the link by which the stack sends
// the other direction, and never the detour or a link that has gone.
INLINE void refresh_reinject_hop(struct __sk_buff *skb, struct packet_context *packet,
                                 const struct settings *settings, struct side *side, struct side *other)
{
    if (packet->hook == HOOK_TO_UPLINK && other->hop.kind == HOP_REINJECT && !is_reply(packet)) {
        struct link *link = find_link(skb->ifindex);
        if (link)
            other->hop = hop_into_stack(skb->ifindex, link);
    }
    if (side->hop.kind == HOP_REINJECT ? !find_link(side->hop.ifindex)
                                       : side->hop.kind == HOP_CONTINUE && is_on_detour(skb, settings))
        reinject_by_route(skb, packet, side, other);
}
